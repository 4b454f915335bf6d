import logging

import pytest

from masking.engine.runner import Runner
from tests.endpoint.support import serving


@pytest.fixture(scope="package", autouse=True)
def steering():
    """Passes go through the `Endpoint` of a model that has one."""
    forward = Runner.forward

    def steered(runner, chunks):
        endpoint = getattr(getattr(runner, "model", None), "endpoint", None)
        return endpoint.steer(runner, forward, chunks) if endpoint else forward(runner, chunks)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runner, "forward", steered)
        yield


@pytest.fixture(scope="module")
def shared_endpoint():
    with serving() as endpoint:
        yield endpoint


@pytest.fixture
def api(shared_endpoint):
    shared_endpoint.reset()
    return shared_endpoint


@pytest.fixture
def log(caplog):
    """Gives the server's lines so far."""
    caplog.set_level(logging.INFO, "masking.serve")
    return lambda: [r.getMessage() for r in caplog.records if r.name == "masking.serve"]
