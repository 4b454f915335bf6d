import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from masking.engine import scheduler
from tests import support

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("MASKING_EXAMPLES", "40")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # The test models are so small that threads only get in each other's way.
# How far the engine drafts would else depend on the machine's load.
scheduler.perf_counter = lambda: 0.0

# `pytest -m quick` runs these in about a minute: some of each layer, and none of the slow searches.
QUICK = (
    *("test_choice", "test_layers", "tools/", "release/", "schemas/test_closing"),
    *("prompt/test_histories", "constraint/test_modes"),
    *("constraint/test_parser", "decoding/test_engine", "formats/test_faults"),
    *("agent/test_loop", "agent/test_policy", "endpoint/test_completions"),
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(QUICK):
            item.add_marker(pytest.mark.quick)


def pytest_collection_finish():
    """Or the collector walks all of torch's and transformers' objects, again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_sessionfinish():
    gc.unfreeze()  # Some extensions complain of leaks at exit otherwise.


@pytest.fixture(scope="session")
def granite():
    return support.tokenizer("granite")


@pytest.fixture(scope="session")
def smol():
    return support.tokenizer("smol")


@pytest.fixture(scope="session", params=support.TOKENIZERS)
def tokenizer(request):
    """Each kind of tokenizer in turn."""
    return support.tokenizer(request.param)
