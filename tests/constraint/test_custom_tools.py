"""Custom tools: the input follows the tool's own grammar, in whatever notation a model writes."""

import re

import pytest

from masking import Choice, MaskingError, ToolMask
from masking.tools.custom import input_problem
from tests import support
from tests.drive import Call, passes, random_walk, turn_ids, write_calls
from tests.formats.support import OWN, tokenizer_for
from tests.support import PATCH, PATCH_TOOL, TOOLS, call, custom

NESTED = custom("nest", 'start: "(" start* ")" | "\\"" | "\\\\" | "\\n" | "é"')
CODE = custom("code", r"[A-C]{2}/\d\n", "regex")
REQUIRED = Choice.required(max_calls=1)


def written(mask, name, text):
    return write_calls(mask.format, [Call(name, {"input": text}, "abcdefghi")])


def parsed(mask, tokenizer, text):
    prompt, turn = turn_ids(mask, tokenizer, text)
    return mask.parse(prompt + turn)


@pytest.mark.parametrize("family", OWN)
def test_the_mask_passes_just_the_texts_of_the_grammar(family):
    tokenizer = tokenizer_for(family)
    mask = ToolMask(tokenizer, [PATCH_TOOL, NESTED, CODE])
    good = [("apply_patch", PATCH), ("apply_patch", PATCH.strip()), ("code", "AB/7\n")]
    good += [("nest", '(()("\\é\n))')]
    bad = [("apply_patch", PATCH.replace("\n+", "\n")), ("apply_patch", PATCH[:-14])]
    bad += [("nest", "(()"), ("nest", "(e)"), ("nest", ""), ("code", "AB/7"), ("code", "AB/7\n\n")]
    for name, text in good + bad:
        turn, is_good = written(mask, name, text), (name, text) in good
        assert passes(mask, tokenizer, "auto", turn, end=False) == is_good, turn
        calls = parsed(mask, tokenizer, turn).calls
        assert [made.arguments for made in calls] == [{"input": text}] * is_good


@pytest.mark.parametrize("family", OWN)
def test_whatever_the_model_writes_follows_the_grammar(family):
    mask = ToolMask(tokenizer_for(family), [custom("say", r'(a"|\\b|\n|é){3}<', "regex")])
    for seed in range(3):
        (made,) = mask.parse(random_walk(mask, REQUIRED, seed), REQUIRED).calls
        assert re.fullmatch(r'(a"|\\b|\n|é){3}<', made.arguments["input"])


def test_tokens_that_span_escapes_and_quotes_pass_on_a_real_vocabulary(granite):
    mask = ToolMask(granite, [PATCH_TOOL])
    turn = call("apply_patch", {"input": PATCH})
    assert passes(mask, granite, "auto", turn)
    assert passes(mask, granite, "auto", turn.replace("é", r"\u00e9 \ud83d\ude80 \u003c"))
    assert not passes(mask, granite, "auto", turn.replace(r"\n-", r"\nx"))


def test_the_model_is_shown_the_grammar_and_free_text_has_none():
    tokenizer = support.tokenizer("bytes")
    mask = ToolMask(tokenizer, [CODE, {"type": "custom", "name": "note"}])
    assert "[A-C]{2}/" in tokenizer.decode(mask.prompt(support.ASK, "auto")["input_ids"][0])
    assert passes(mask, tokenizer, "auto", call("note", {"input": 'any "thing"\n'}))


def test_a_rejection_says_where_the_input_left_its_grammar():
    tokenizer = support.tokenizer("bytes")
    turn = call("apply_patch", {"input": PATCH.replace("\n-", "\nx")})
    (rejected,) = parsed(ToolMask(tokenizer, [PATCH_TOOL]), tokenizer, turn).rejected
    assert "leaves its grammar in line 4, at 'x" in rejected.message


CHAIN = "start: a0\n" + "".join(f'a{n}: "x" a{n + 1}\n' for n in range(3000)) + 'a3000: "y"'


@pytest.mark.parametrize("grammar", ["start: nothing", "", 'start: "\ud800"', CHAIN], ids=range(4))
def test_a_grammar_that_does_not_compile_fails_its_tool_alone(grammar):
    tokenizer = support.tokenizer("bytes")
    mask = ToolMask(tokenizer, [*TOOLS, custom("broken", grammar)])
    assert passes(mask, tokenizer, "auto", call("browser_close", {}))
    with pytest.raises(MaskingError, match="'broken' has a "):
        mask.check()


@pytest.mark.parametrize(
    "fields",
    [
        {"grammar": 'start: "a"'},
        {"syntax": "regex", "definition": "a"},
        {"format": {"type": "text", "syntax": "regex", "definition": "a"}},
    ],
)
def test_a_grammar_in_the_wrong_place_is_an_error(fields):
    with pytest.raises(MaskingError, match="grammar that would be ignored"):
        ToolMask(support.tokenizer("bytes"), [{"type": "custom", "name": "a", **fields}])


def test_half_of_a_surrogate_pair_is_no_question_mark():
    assert input_problem('start: "a?"', "a?") is None
    assert "leaves its grammar" in input_problem('start: "a?"', "a\ud800")
