"""A setting takes effect or is refused."""

import pytest

from masking import Conversation, Local, MaskingError, Policy, Server, ToolMask, Workspace
from tests import support
from tests.decoding.models import MASK, TOKENIZER, shared

MAKERS = {
    "policy max_steps window state": lambda _: Conversation(shared(), MASK),
    "start final on_error": lambda _: Policy({"work": "auto"}),
    "root limit": Workspace,
    "cache_bytes cache_dir": lambda _: Local(shared()),
    "timeout cache_salt window": lambda _: Server("http://127.0.0.1:1", "never-asked"),
    "focus extra_keys tools": lambda _: ToolMask(TOKENIZER, support.TOOLS),
}


@pytest.mark.parametrize("names", MAKERS)
def test_a_setting_that_would_be_ignored_cannot_be_assigned(names, tmp_path):
    made = MAKERS[names](tmp_path)
    for name in names.split():
        with pytest.raises(AttributeError, match=f"{name} can't be assigned"):
            setattr(made, name, 200)


@pytest.mark.parametrize("name", ["extra_keys", "strict", "focus", "faithful"])
def test_text_is_no_flag_for_a_mask(name):
    with pytest.raises(MaskingError, match="True or False"):
        ToolMask(TOKENIZER, support.TOOLS, **{name: "false"})


@pytest.mark.parametrize("name", ["do_sample", "prefill", "logprobs", "renormalize_logits"])
def test_text_is_no_flag_for_a_turn(name):
    with pytest.raises(MaskingError, match=f"{name} must be True or False"):
        MASK.generate(shared(), support.ASK, "auto", **{name: "false"})


def test_text_is_no_flag_for_a_prompt():
    with pytest.raises(MaskingError, match="True or False"):
        MASK.prompt(support.ASK, "required", prefill="false")


def test_a_trace_past_the_window_is_refused():
    local = Local(shared())
    local.window = 50
    with pytest.raises(MaskingError, match="window of 50"):
        MASK.trace(local, MASK.prompt(support.ASK, "required")["input_ids"], "required")
