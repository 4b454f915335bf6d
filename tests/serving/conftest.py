from contextlib import ExitStack

import pytest

from masking import Server, ToolMask
from masking.backends.remote import transport
from tests import support
from tests.serving.fake import MODEL, FakeServer


@pytest.fixture(scope="module")
def small():
    return support.tokenizer("bytes")


@pytest.fixture(scope="module")
def mask(small):
    return ToolMask(small, support.TOOLS)


@pytest.fixture(scope="module")
def classic(small):
    """Its tag enforces all that it can."""
    return ToolMask(small, support.TOOLS, faithful=False)


@pytest.fixture
def pauses(monkeypatch):
    """The waits between tries, which are noted and not taken."""
    noted = []
    monkeypatch.setattr(transport, "sleep", noted.append)
    return noted


@pytest.fixture
def serve(small, pauses, monkeypatch):
    """Start a fake server with a script. Gives it, and a `Server` for it."""
    monkeypatch.delenv("MASKING_API_KEY", raising=False)
    with ExitStack() as stack:

        def start(*script, tokenizer=small, client=None, **options):
            fake = stack.enter_context(FakeServer(tokenizer, *script, **options))
            return fake, stack.enter_context(Server(fake.url, MODEL, **client or {}))

        yield start
