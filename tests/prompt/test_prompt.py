import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import AddedToken

from masking import MaskingError, ToolMask
from tests import support
from tests.drive import (
    pieces_of,
    prompt_ids,
)
from tests.prompt.templates import HERMES_3, HISTORY, QWEN_3, Setup, calls, says
from tests.support import ASK, TOOLS, needs_data


@pytest.mark.parametrize("length", [2, 5, 7])
def test_ordinary_text_gives_the_ids_of_apply_chat_template(setup, length):
    history = [*HISTORY]
    if setup.template == HERMES_3:  # It would drop the text beside a call.
        history[2] = {**history[2], "content": ""}
    for messages in (history[:length], history[1:length]):
        assert prompt_ids(setup.mask(), messages) == setup.reference(messages)


@pytest.mark.parametrize("size", [1, 2, 33, 34, 70])
def test_a_catalog_of_any_size_is_listed_as_the_template_lists_it(setup, size):
    tools = [support.tool(f"t{i}", {"x": {"type": "string"}}) for i in range(size)]
    assert prompt_ids(setup.mask(tools), ASK) == setup.reference(ASK, tools)


def test_a_long_text_is_encoded_in_chunks_to_the_same_ids(setup):
    messages = [says("user", 'The quick fox: {"n": 1000000}  naïve 東京 x\n\n ' * 8000)]
    assert prompt_ids(setup.mask(), messages) == setup.reference(messages)


@pytest.mark.parametrize("system", [None, "Be brief.\n"])
def test_the_pieces_add_up_to_the_whole(setup, system):
    mask = setup.mask()
    first = [says("system", system)] if system else []
    ids = pieces_of(mask).opening(system) + pieces_of(mask).continuation(ASK, "opening")
    assert ids == pieces_of(mask).history([*first, *ASK])
    assert ids + pieces_of(mask).header("user") == prompt_ids(mask, [*first, *ASK])
    more = [says("user", "Now."), says("user", " ")]
    ids += pieces_of(mask).continuation(more, "user") + pieces_of(mask).header("user")
    assert ids == prompt_ids(mask, [*first, *ASK, *more])


@pytest.mark.parametrize("new", [HISTORY[3:5], HISTORY[6:], [HISTORY[3], HISTORY[6]]])
def test_a_continuation_follows_a_sampled_turn(setup, new):
    mask = setup.mask()
    whole = prompt_ids(mask, [*ASK, calls({"url": "a"}), *new])
    tail = pieces_of(mask).continuation(new, "assistant") + pieces_of(mask).header(new[-1]["role"])
    assert whole[-len(tail) :] == tail
    assert setup.tokenizer.decode(whole[: -len(tail)]).endswith(mask.format.end)
    assert "</tool_call>" in setup.tokenizer.decode(whole[: -len(tail)][-12:])


def test_a_continuation_renders_neither_the_catalog_nor_the_past(granite):
    source = "{{ saw(messages | length, tools | length) if saw }}" + granite.chat_template
    mask = ToolMask(granite, [support.tool(f"t{i}") for i in range(500)], template=source)
    rendered = []
    spy = {"saw": lambda *counts: rendered.append(counts) or ""}
    pieces_of(mask).continuation([says("tool", "done")], "assistant", spy)
    assert rendered == [(3, 1)]


@needs_data
@pytest.mark.parametrize("thinking", [True, False])
def test_enable_thinking_does_not_move_the_end_of_the_prompt(thinking):
    mask = Setup("bytes", QWEN_3).mask()
    assert prompt_ids(mask, ASK, {"enable_thinking": thinking}) == prompt_ids(mask, ASK)


def test_template_kwargs_reach_the_template():
    setup, documents = Setup("granite"), [{"title": "T", "text": "1 < 2"}]
    ids = prompt_ids(setup.mask(), ASK, {"documents": documents})
    assert ids == setup.reference(ASK, documents=documents) != setup.reference(ASK)


@pytest.mark.parametrize("name", ["tools", "messages", "add_generation_prompt"])
def test_template_kwargs_that_the_mask_sets_are_refused(name):
    with pytest.raises(MaskingError, match=name):
        prompt_ids(Setup("bytes").mask(), ASK, {name: None})


def test_the_tokenizer_is_left_alone_and_its_settings_do_not_matter():
    tokenizer = copy.deepcopy(support.tokenizer("bytes"))
    tokenizer.backend_tokenizer.enable_truncation(5)
    before = tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template
    assert prompt_ids(ToolMask(tokenizer, TOOLS), HISTORY) == Setup("bytes").reference(HISTORY)
    assert (tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template) == before


def test_added_words_and_markers_that_strip_are_encoded_as_the_tokenizer_does():
    setup = Setup("bytes")
    setup.tokenizer = copy.deepcopy(setup.tokenizer)
    setup.tokenizer.add_tokens(["pages", AddedToken("<tools>", lstrip=True, rstrip=True)])
    assert prompt_ids(setup.mask(), HISTORY) == setup.reference(HISTORY)


def test_a_pickled_mask_keeps_the_source_of_its_template_file(tmp_path):
    path = tmp_path / "mine.jinja"
    path.write_text(support.tokenizer("granite").chat_template.replace("helpful", "calm"))
    tokenizer = copy.deepcopy(support.tokenizer("bytes"))
    markers = ["<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>"]
    tokenizer.add_tokens(markers, special_tokens=True)
    mask = ToolMask(tokenizer, TOOLS, template=path)
    path.unlink()
    assert prompt_ids(pickle.loads(pickle.dumps(mask)), HISTORY) == prompt_ids(mask, HISTORY)


def test_another_process_gives_the_same_ids():
    code = (
        "from tests.prompt.test_prompt import *; print(prompt_ids(Setup('smol').mask(), HISTORY))"
    )
    root = Path(support.__file__).parents[1]
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True)
    assert printed.strip() == str(prompt_ids(Setup("smol").mask(), HISTORY))


@pytest.mark.parametrize("variables", ["documents", {1: "a"}])
def test_template_kwargs_that_are_no_variables_are_refused(smol, variables):
    with pytest.raises(MaskingError, match="template_kwargs must be a dict"):
        prompt_ids(ToolMask(smol, support.TOOLS), support.ASK, variables)


def test_a_message_that_holds_itself_is_refused(smol):
    message = says("user", "a")
    message["parent"] = message
    with pytest.raises(MaskingError, match="holds itself"):
        prompt_ids(ToolMask(smol, support.TOOLS), [message])
