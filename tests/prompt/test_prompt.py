import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import AddedToken

from masking.errors import MaskingError
from masking.formats.template import Template
from masking.prompt.chat import Chat
from masking.tokenizer import encoder
from masking.tools.definitions import as_tools
from tests import support
from tests.prompt.templates import HISTORY, QWEN_3, Setup, calls, says
from tests.support import ASK, TOOLS, needs_data


@pytest.mark.parametrize("length", [2, 5, 7])
def test_ordinary_text_gives_the_ids_of_apply_chat_template(setup, length):
    for messages in (HISTORY[:length], HISTORY[1:length]):
        assert setup.chat().encode(messages) == setup.reference(messages)


@pytest.mark.parametrize("size", [1, 2, 33, 34, 70])
def test_a_catalog_of_any_size_is_listed_as_the_template_lists_it(setup, size):
    tools = [support.tool(f"t{i}", {"x": {"type": "string"}}) for i in range(size)]
    assert setup.chat(tools).encode(ASK) == setup.reference(ASK, tools)


def test_a_long_text_is_encoded_in_chunks_to_the_same_ids(setup, monkeypatch):
    monkeypatch.setattr(encoder, "_CHUNK", 256)
    messages = [says("user", 'The quick fox: {"n": 1000000}  naïve 東京 x\n\n ' * 80)]
    assert setup.chat().encode(messages) == setup.reference(messages)


@pytest.mark.parametrize("system", [None, "Be brief.\n"])
def test_the_pieces_add_up_to_the_whole(setup, system):
    chat = setup.chat()
    first = [says("system", system)] if system else []
    ids = chat.opening(system) + chat.continuation(ASK, "opening")
    assert ids == chat.history([*first, *ASK])
    assert ids + chat.header("user") == chat.encode([*first, *ASK])
    more = [says("user", "Now."), says("user", " ")]
    ids += chat.continuation(more, "user") + chat.header("user")
    assert ids == chat.encode([*first, *ASK, *more])


@pytest.mark.parametrize("new", [HISTORY[3:5], HISTORY[6:], [HISTORY[3], HISTORY[6]]])
def test_a_continuation_follows_a_sampled_turn(setup, new):
    chat = setup.chat()
    whole = chat.encode([*ASK, calls({"url": "a"}), *new])
    tail = chat.continuation(new, "assistant") + chat.header(new[-1]["role"])
    assert whole[-len(tail) :] == tail
    assert setup.tokenizer.decode(whole[: -len(tail)]).endswith(chat.format.end)
    assert "</tool_call>" in setup.tokenizer.decode(whole[: -len(tail)][-12:])


def test_a_continuation_renders_neither_the_catalog_nor_the_past(granite, monkeypatch):
    chat = Chat(granite, as_tools([support.tool(f"t{i}") for i in range(500)]))
    chat.header("user")
    rendered, render = [], Template.render

    def spy(self, messages, tools, **extra):
        rendered.append((len(messages), len(tools)))
        return render(self, messages, tools, **extra)

    monkeypatch.setattr(Template, "render", spy)
    chat.continuation([says("tool", "done")], "assistant")
    assert rendered == [(3, 1)]


@needs_data
@pytest.mark.parametrize("thinking", [True, False])
def test_enable_thinking_does_not_move_the_end_of_the_prompt(thinking):
    chat = Setup("bytes", QWEN_3).chat()
    assert chat.encode(ASK, {"enable_thinking": thinking}) == chat.encode(ASK)


def test_template_kwargs_reach_the_template():
    setup, documents = Setup("granite"), [{"title": "T", "text": "1 < 2"}]
    ids = setup.chat().encode(ASK, {"documents": documents})
    assert ids == setup.reference(ASK, documents=documents) != setup.reference(ASK)


@pytest.mark.parametrize("name", ["tools", "messages", "add_generation_prompt"])
def test_template_kwargs_that_the_mask_sets_are_refused(name):
    with pytest.raises(MaskingError, match=name):
        Setup("bytes").chat().encode(ASK, {name: None})


def test_the_tokenizer_is_left_alone_and_its_settings_do_not_matter():
    tokenizer = copy.deepcopy(support.tokenizer("bytes"))
    tokenizer.backend_tokenizer.enable_truncation(5)
    before = tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template
    assert Chat(tokenizer, as_tools(TOOLS)).encode(HISTORY) == Setup("bytes").reference(HISTORY)
    assert (tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template) == before


def test_added_words_and_markers_that_strip_are_encoded_as_the_tokenizer_does():
    setup = Setup("bytes")
    setup.tokenizer = copy.deepcopy(setup.tokenizer)
    setup.tokenizer.add_tokens(["pages", AddedToken("<tools>", lstrip=True, rstrip=True)])
    assert setup.chat().encode(HISTORY) == setup.reference(HISTORY)


def test_a_chat_survives_pickling(tmp_path):
    path = tmp_path / "mine.jinja"
    path.write_text(support.tokenizer("granite").chat_template.replace("helpful", "calm"))
    tokenizer = copy.deepcopy(support.tokenizer("bytes"))
    markers = ["<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>"]
    tokenizer.add_tokens(markers, special_tokens=True)
    chat = Chat(tokenizer, as_tools(TOOLS), path)
    path.unlink()
    assert pickle.loads(pickle.dumps(chat)).encode(HISTORY) == chat.encode(HISTORY)


def test_another_process_gives_the_same_ids():
    code = "from tests.prompt.templates import *; print(Setup('smol').chat().encode(HISTORY))"
    root = Path(support.__file__).parents[1]
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True)
    assert printed.strip() == str(Setup("smol").chat().encode(HISTORY))


@pytest.mark.parametrize("variables", ["documents", {1: "a"}])
def test_template_kwargs_that_are_no_variables_are_refused(smol, variables):
    with pytest.raises(MaskingError, match="template_kwargs must be a dict"):
        Chat(smol, as_tools(support.TOOLS)).encode(support.ASK, variables)


def test_a_message_that_holds_itself_is_refused(smol):
    message = says("user", "a")
    message["parent"] = message
    with pytest.raises(MaskingError, match="holds itself"):
        Chat(smol, as_tools(support.TOOLS)).encode([message])
