"""Whatever call a model wants, it gets that very call, a respelling of it, or a rejection."""

import json

from hypothesis import given
from hypothesis import strategies as st

from masking import ToolMask
from tests import support
from tests.drive import prompt_ids, vocabulary_of
from tests.faithful.models import Wants, made, raw_call, reasons
from tests.strategies import arguments, catalogs
from tests.support import call

TOKENIZERS = st.sampled_from(["bytes", "sentencepiece"]).map(support.tokenizer)
SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-9999, 9999),
    st.floats(-99, 99),
    st.text("aB1 -", max_size=6),
)
VALUES = SCALARS | st.lists(SCALARS, max_size=3)


def meaning(value):
    """What is left of a value without any of the spellings that a repair may change."""
    if isinstance(value, dict):
        members = {key.lower(): meaning(each) for key, each in value.items()}
        return {key: each for key, each in members.items() if each is not None} or None
    if isinstance(value, list):
        return meaning(value[0]) if len(value) == 1 else [*map(meaning, value)] or None
    text = (value if isinstance(value, str) else json.dumps(value)).strip().lower()
    try:
        return float(text)
    except ValueError:
        return None if text in ("", "null") else text


@st.composite
def changed(draw, value):
    """The value with one part replaced, added or taken out."""
    steps = list(value) if isinstance(value, dict) else list(range(len(value)))
    if not steps or draw(st.integers(0, 5)) == 0:
        more = draw(VALUES)
        return value | {"extra": more} if isinstance(value, dict) else [*value, more]
    value, step = value.copy(), draw(st.sampled_from(steps))
    if draw(st.integers(0, 5)) == 0:
        del value[step]
    else:
        value[step] = draw(changed(value[step]) if isinstance(value[step], dict | list) else VALUES)
    return value


@given(TOKENIZERS, catalogs(), st.booleans(), st.data())
def test_the_call_is_the_wish_or_is_rejected(tokenizer, tools, is_lost, data):
    mask, function = ToolMask(tokenizer, tools), data.draw(st.sampled_from(tools))["function"]
    name, valid = function["name"], data.draw(arguments(function["parameters"]))
    assert made(Wants(mask, call(name, valid)).generate(max_new_tokens=3000)) == [(name, valid)]

    wish = data.draw(changed(valid))
    compact = data.draw(st.booleans())
    text = raw_call(json.dumps(wish, separators=(",", ":")), name) if compact else call(name, wish)
    turn = Wants(mask, text, *([] if is_lost else [call(name, wish), call(name, valid)])).generate(
        max_new_tokens=3000
    )
    if mask.parse(prompt_ids(mask) + vocabulary_of(mask).encode(text.encode())).calls:
        assert made(turn) == [(name, wish)]
    elif turn.calls:
        ((called, repaired),) = made(turn)
        implied = {key: repaired[key] for key in repaired.keys() - wish.keys()}
        assert called == name and meaning(repaired) == meaning(wish | implied)
        assert all(value is None or key in implied_by(function) for key, value in implied.items())
    else:
        assert reasons(turn) in (["substitution"], ["invalid_arguments"])


def implied_by(function):
    """The keys that have only one valid value."""
    properties = function["parameters"].get("properties", {})
    return {k for k, s in properties.items() if "const" in s or len(s.get("enum", ())) == 1}
