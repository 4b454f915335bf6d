"""The reader on formats that no model has."""

from hypothesis import given
from hypothesis import strategies as st

from masking.formats.call_format import CallFormat, Notation, Parameters, TurnStart, ValueLiterals
from masking.formats.reading import read
from masking.formats.template import Template
from masking.formats.writer import Call, write_calls

TOKENS = {"<|role|>", "<|end|>", "<|a|>", "<|b|>", "<|q|>"}
START = TurnStart("<|role|>assistant\n")
SOURCE = (
    "<|role|>tools\n{{ tools | tojson }}<|end|>"
    "{% for m in messages %}<|role|>{{ m.role }}\n{{ m.content }}"
    "{{ write(m.tool_calls) if m.tool_calls }}<|end|>{% endfor %}"
    "{{ '<|role|>assistant\n' if add_generation_prompt }}"
)
PYTHON = {"true": "True", "false": "False", "null": "None"}
one_of = st.sampled_from
space = one_of(["", "\n", " ", "\n  "])


@st.composite
def parameters(draw):
    before_key, before, after = draw(
        one_of([("<p=", ">", "</p>"), ('<|a|>key="', '">', "<|b|>"), ("<k>", "</k><v>", "</v>")])
    )
    gap = draw(space)
    literals = ValueLiterals(before + gap, gap + after)
    typed = literals._replace(before=f"{before}(json){gap}")
    raw = Notation("", "none", **draw(one_of([{}, PYTHON])))
    tagged = Parameters(before_key, draw(space), literals, draw(one_of([literals, typed])), raw)
    quoted = draw(
        one_of([Notation(), Notation("'", "python", **PYTHON), Notation("<|q|>", "none")])
    )
    plain = ValueLiterals(draw(one_of(["=", ": "])), "")
    return draw(one_of([tagged, Parameters("", draw(one_of([",", "; "])), plain, plain, quoted)]))


@st.composite
def formats(draw):
    around = draw(one_of([("", ""), ("<calls>\n", "\n</calls>"), ("<|a|>[", "]<|b|>")]))
    before_name, after_name, after_arguments = draw(
        one_of(
            [
                ("<call name='", "'>", "</call>"),
                ("<|b|>fn.", ":«number»<|a|>", "<|b|>!"),
                ("CALL ", "(", ")"),
                ("<to=", " id=«id»>«name»\n", "\n</to>"),
            ]
        )
    )
    drawn = draw(st.none() | parameters())
    notations = [Notation(), Notation(comma=",", colon=":")]
    if drawn:
        notations += [Notation("'", "python", **PYTHON), Notation("<|q|>", "none", bare_keys=True)]
    return CallFormat(
        *(START, START, "<|end|>", "<|end|>"),
        before_calls=around[0],
        after_calls=around[1],
        between_calls=draw(space | st.just(", ")),
        before_name=before_name,
        after_name=after_name,
        after_arguments=after_arguments,
        parameters=drawn,
        no_arguments=drawn and after_name + draw(space) + after_arguments,
        notation=draw(one_of(notations)),
        first_number=draw(one_of([0, 1])),
    )


words = st.text("abc_", min_size=1, max_size=4)
scalars = st.none() | st.booleans() | st.integers() | st.text("a1 \n'\"\\<é", max_size=5)
values = st.recursive(scalars, lambda v: st.lists(v) | st.dictionaries(words, v), max_leaves=4)
calls = st.builds(Call, words, st.dictionaries(words, values, max_size=3), st.just("abcdefghi"))


@given(format=formats(), turn=st.lists(calls, min_size=1, max_size=3))
def test_a_drawn_format_is_read_back(format, turn):
    def write(made):
        return write_calls(format, [Call(**call["function"], id=call["id"]) for call in made])

    reading = read(Template(SOURCE, {"write": write}), TOKENS, whose="drawn", impose=False)
    assert write_calls(reading.format, turn) == write_calls(format, turn)
    assert reading.format.after_user == START
