"""The figures on invented values, from turns whose labels are known."""

from benchmarks.grounding import measure
from masking import load_cases
from tests.support import TOOLS


def row(arguments, *, missing=None, reason="substituted"):
    calls = [{"name": "browser_open", "arguments": arguments}] if arguments else []
    group = measure.MISSING if missing else measure.COMPLETE
    labels = {"group": group, "held_out_param": missing, "reason": reason}
    return {"case": "1", "calls": calls, "rejected_calls": [], **labels}


def test_recall_needs_the_invented_argument_itself_to_be_marked():
    [case] = load_cases([{"messages": "Open example.com in tab 2", "tools": TOOLS}])
    rows = [
        row({"url": "acme.org"}, missing="url"),
        row({"url": "example.com", "tab": 7}, missing="url"),
        row({"url": "example.com"}, missing="tab"),
        row(None, missing="url"),
        row({"url": "example.com", "tab": 2}, reason="right_call"),
        row({"url": "example.com", "tab": 7}, reason="right_call"),
        row({"url": "acme.org"}, reason="wrong_arguments"),
    ]
    calls = list(measure.written(rows, {"1": case}))
    assert calls == [(True, True), (True, False), (False, False), (False, True)]
    assert measure.separation({"ours": calls}).count("1 of 2, 50%") == 3
    assert "| A call with a value for it | 2 of 4, 50%" in measure.behaviour(rows)
