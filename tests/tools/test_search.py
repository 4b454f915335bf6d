import pickle

import pytest

from masking import MaskingError, ToolMask
from tests import support
from tests.support import TOOLS, tool

CATALOG = [
    *TOOLS,
    tool("listPullRequests"),
    {"name": "a", "description": "Get the forecast from GitHub."},
    {"name": "天气", "description": "查询城市的温度"},
    tool("b", {"options": {"properties": {"zip_code": {"description": "Postal."}}}}),
    {"name": "_"},
]


@pytest.fixture(scope="module")
def mask():
    return ToolMask(support.tokenizer("bytes"), CATALOG)


@pytest.mark.parametrize(
    ("text", "best"),
    [
        ("Keep SCROLLING", "browser_scroll"),
        ("Which pull request is mine?", "listPullRequests"),
        ("forecasts", "a"),
        ("github", "a"),
        ("北京的温度", "天气"),
        ("the pid", "shell_kill"),
        ("down", "browser_scroll"),
        ("zip", "b"),
        ("postal", "b"),
    ],
)
def test_a_tool_is_found_by_its_name_description_or_arguments(mask, text, best):
    assert mask.search(text, 1) == [best]


def test_only_tools_that_match_are_found_and_ties_keep_the_catalogs_order(mask):
    assert mask.search("") == mask.search("the unheard") == []
    assert mask.search("kill", 99) == ["shell_kill"]
    twins = ToolMask(support.tokenizer("bytes"), [tool("send_z"), tool("send_y")])
    assert twins.search("send") == ["send_z", "send_y"]
    assert pickle.loads(pickle.dumps(mask)).search("kill", 1) == ["shell_kill"]


@pytest.mark.parametrize(
    ("text", "k", "cause"),
    [(support.ASK, 1, "takes a text"), ("a", 0, "1 or more"), ("a", 2.0, "whole number")],
)
def test_bad_input_is_refused(mask, text, k, cause):
    with pytest.raises(MaskingError, match=cause):
        mask.search(text, k)
