"""No one request takes the server down."""

import itertools
import json
import threading
from contextlib import closing

import pytest

from masking import load_tools
from masking.endpoint import limits, masks, server
from masking.schema import budget
from masking.schema.patterns import pattern
from tests.endpoint.support import FEW, OPEN, called, error_of, serving, user, wait_for
from tests.support import ASK, DATA, needs_data, tool

CATALOGS = DATA / "catalogs"
HUGE = "1 " * 500_000


def costly(n):
    """A schema that is within the library's own limits."""
    return {"enum": [{"a": i, "b": n} for i in range(1000)]}


def test_a_catalog_has_a_budget_beyond_that_of_each_tool(api):
    tools = [tool(f"t{n}", {"x": costly(n)}) for n in range(9)]
    error = error_of(api.post(tools=tools))
    assert (error["code"], error["param"]) == ("schema_too_costly", "tools")


@pytest.mark.parametrize(
    ("ours", "param"),
    [
        (
            {"narrow": {f"t{n}": {"x": {"pattern": rf"\b\p{{L}}{{99}}{n}"}} for n in range(9)}},
            "narrow",
        ),
        ({"allow": [f"[t{n}]" + "*" * 240 for n in range(1000)]}, "allow"),
    ],
)
def test_so_have_our_own_options(api, ours, param):
    tools = [tool(f"t{n}", {"x": {"type": "string"}}) for n in range(9)]
    error = error_of(api.post(tools=tools, masking=ours))
    assert (error["code"], error["param"]) == ("schema_too_costly", f"masking.{param}")


@pytest.fixture
def reading(monkeypatch):
    """Holds up the reading of a catalog: when it is reached, its release, and how it ended."""

    def prepare(*arguments):
        reached.set()
        assert go_on.wait(60)
        try:
            outcomes.append(real(*arguments))
        except Exception as error:
            outcomes.append(type(error).__name__)
            raise

    reached, go_on, outcomes, real = threading.Event(), threading.Event(), [], masks.prepare
    monkeypatch.setattr(masks, "prepare", prepare)
    return reached, go_on, outcomes


def test_a_shutdown_answers_a_request_that_is_being_read_and_stops_that(reading, monkeypatch):
    reached, go_on, outcomes = reading
    monkeypatch.setattr(server, "GRACE", 0)
    with serving() as api:
        connection = api.send(tools=[tool(f"t{n}", {"shut": {"const": n}}) for n in range(5)])
        assert reached.wait(60)
    go_on.set()
    with closing(connection):
        assert connection.getresponse().status == 503
    assert wait_for(lambda: outcomes) == ["ClientDisconnect"]


def test_reading_stops_when_the_client_hangs_up(api, log, reading):
    reached, go_on, outcomes = reading
    connection = api.send(tools=[tool(f"t{n}", {"hung_up": {"const": n}}) for n in range(5)])
    assert reached.wait(60)
    connection.close()
    wait_for(lambda: any("error=hung_up" in line for line in log()))
    go_on.set()
    assert wait_for(lambda: outcomes) == ["ClientDisconnect"]


def test_a_mask_that_is_slow_at_each_token_ends_only_its_own_request(api, monkeypatch):
    api.says = OPEN
    with monkeypatch.context() as patch:
        patch.setattr(limits, "thread_time", itertools.count(step=0.5).__next__)
        assert error_of(api.post(tools=FEW))["code"] == "schema_too_costly"
    assert len(called(api.chat(tools=FEW))) == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [user(HUGE)]},
        {"messages": [user(" " * 3_000_000)]},
        {"messages": [*ASK, {"role": "assistant", "content": HUGE}, *ASK]},
        {"tools": [{"name": "a", "description": HUGE}], "masking": {"focus": True}},
    ],
    ids=["user", "spaces", "assistant", "tool"],
)
def test_a_prompt_far_past_the_window_is_refused_before_it_is_rendered(api, monkeypatch, fields):
    monkeypatch.delattr("masking.endpoint.service.Service._history")
    assert error_of(api.post(**fields))["code"] == "context_length_exceeded"


def test_text_that_the_prompt_leaves_out_doesnt_count(api):
    tools = [{"name": "a", "description": HUGE}, {"name": "b"}]
    assert api.post(tools=tools, masking={"focus": True, "allow": "b"}).is_success


def test_what_costly_schemas_left_in_memory_is_dropped_after_a_while(api, monkeypatch):
    monkeypatch.setattr(budget, "_KEPT_STEPS", 200_000)
    kept = pattern("kept")
    api.post(tools=[tool("t", {"x": {"pattern": r"\b\p{L}{98}"}})], max_tokens=1)
    assert pattern("kept") is not kept


@needs_data
def test_all_the_real_catalogs_together_are_well_within_the_budget(api, monkeypatch):
    monkeypatch.setattr(limits, "STEPS", limits.STEPS // 2)
    tools = [
        {"name": one.name, "parameters": json.loads(one.document)}
        for path in CATALOGS.glob("*.json")
        for one in load_tools(path, prefix=f"{path.stem}_")
    ]
    ours = {"focus": True, "allow": tools[0]["name"]}
    assert len(tools) > 400 and api.post(tools=tools, masking=ours, max_tokens=1).is_success
