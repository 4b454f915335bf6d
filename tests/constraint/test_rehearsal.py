"""Compiling ahead changes no mask, is bounded, and leaves no thread."""

import threading

import pytest
import torch

from masking import Choice, MaskingError, ToolMask
from tests.constraint.test_arguments import calls_of
from tests.constraint.test_families import TOOLS, Model
from tests.decoding.models import TOKENIZER, ask, build, words
from tests.drive import Call
from tests.formats.support import OWN
from tests.support import ASK, tool

GET = Call("get", {"url": "https://a.b/c", "tab": 10})


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "masking-rehearsal"]


def finish():
    for thread in threads():
        thread.join()


def rehearse(mask, choice):
    finish()
    mask.processor(choice)
    finish()


def many(count):
    return [tool(f"t{n}", {f"k{n}": {"type": "boolean"}}) for n in range(count)]


@pytest.mark.parametrize("name", OWN)
def test_a_rehearsed_tool_has_the_same_masks_and_needs_no_compiling(name, monkeypatch):
    fresh, rehearsed = Model(name), Model(name)
    rehearse(rehearsed.mask, Choice.auto())
    ids = [*fresh.mask.prompt(ASK, "auto", prefill=False).input_ids[0].tolist()]
    ids += fresh.ids(fresh.calls(GET))
    asked = calls_of(monkeypatch, "compute_bitmask")
    masks = rehearsed.mask.allowed(ids, "auto")
    few = len(asked)
    assert torch.equal(masks, fresh.mask.allowed(ids, "auto"))
    assert few < len(asked) / 3


@pytest.mark.parametrize(
    ("count", "choice", "compiled"),
    [(800, "auto", 1), (800, Choice.auto("t1?"), 10), (5, "none", 0)],
)
def test_only_likely_tools_are_compiled_and_only_once(count, choice, compiled, monkeypatch):
    mask, grammars = ToolMask(TOKENIZER, many(count)), calls_of(monkeypatch, "deep_copy")
    rehearse(mask, choice)
    assert compiled <= len(grammars) <= 3 * compiled
    mask.processor(choice)
    assert not threads()


def test_a_narrowed_tool_is_rehearsed_under_a_choice_that_thinks(monkeypatch):
    mask, asked = ToolMask(TOKENIZER, TOOLS), calls_of(monkeypatch, "compute_bitmask")
    for url in "ab":
        asked.clear()
        rehearse(
            mask, Choice.specified("get", think=8, narrow={"get": {"url": {"minLength": ord(url)}}})
        )
        assert len(asked) > 10


def test_a_bad_schema_fails_only_at_its_own_call():
    mask = ToolMask(TOKENIZER, [tool("bad", {"a": {"pattern": "("}}), *TOOLS])
    rehearse(mask, "auto")
    with pytest.raises(MaskingError, match="bad"):
        mask.check()


def test_the_first_step_ends_the_thread_and_there_is_only_one():
    finish()
    mask = ToolMask(TOKENIZER, many(100))
    processors = [mask.processor("auto") for _ in range(5)]
    assert len(threads()) <= 1
    for processor in processors:
        processor(mask.prompt(ASK, "auto").input_ids, torch.zeros(1, len(TOKENIZER)))
    assert not threads()


def test_the_engine_compiles_while_it_reads_a_prompt(monkeypatch):
    finish()
    mask, model = ToolMask(TOKENIZER, many(3)), build()
    grammars = calls_of(monkeypatch, "deep_copy")
    hook = model.get_input_embeddings().register_forward_pre_hook(lambda *_: finish())
    mask.generate(model, ask(words(0, 20)), "auto", max_new_tokens=1)
    hook.remove()
    assert len(grammars) >= 3 and not threads()
