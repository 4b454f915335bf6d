"""The reader on formats that no model has."""

from hypothesis import given
from hypothesis import strategies as st

from masking import ToolMask
from tests import support
from tests.drive import (
    Call,
    write_calls,
)
from tests.formats.drawn import START, formats, source_of, tokenizer_with

words = st.text("abc_", min_size=1, max_size=4)
scalars = st.none() | st.booleans() | st.integers() | st.text("a1 \n'\"\\<é", max_size=5)
values = st.recursive(scalars, lambda v: st.lists(v) | st.dictionaries(words, v), max_leaves=4)
calls = st.builds(Call, words, st.dictionaries(words, values, max_size=3), st.just("abcdefghi"))


@given(format=formats(), turn=st.lists(calls, min_size=1, max_size=3))
def test_a_drawn_format_is_read_back(format, turn):
    read = ToolMask(tokenizer_with("bytes"), support.TOOLS, template=source_of(format)).format
    assert write_calls(read, turn) == write_calls(format, turn)
    assert read.after_user == START
