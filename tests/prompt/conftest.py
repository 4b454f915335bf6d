import pytest

from tests.prompt.templates import SETUPS, Setup


@pytest.fixture(scope="module", params=SETUPS)
def setup(request):
    """Each tokenizer with its own template, and each Hermes-format template."""
    return Setup(*request.param)
