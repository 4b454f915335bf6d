"""Chat templates for formats that no model has, and a model that writes whatever it may."""

import json
from dataclasses import asdict, replace
from functools import cache

from hypothesis import strategies as st

from benchmarks.formats.standins import Entry, words_of
from tests import support
from tests.drive import (
    CallFormat,
    Notation,
    Parameters,
    TurnStart,
    ValueLiterals,
)

SPECIAL = ["<|role|>", "<|end|>", "<|wait|>", "<|a|>", "<|b|>", "<|q|>"]
# It shares no code with our own writer, so it can be the judge of what a valid call looks like.
_SOURCE = r"""
{%- macro string(text, n) -%}
  {%- if n.escapes == "json" -%}{{ text | tojson }}
  {%- elif n.escapes == "none" -%}{{ n.quote ~ text ~ n.quote }}
  {%- else -%}'{{ text | replace("\\", "\\\\") | replace("'", "\\'") | replace("\n", "\\n")
    | replace("\r", "\\r") }}'{%- endif -%}
{%- endmacro -%}
{%- macro value(v, n, nested) -%}
  {%- if v is string -%}
    {{ ([v] | string)[1:-1] if nested and n.escapes == "python" else string(v, n) }}
  {%- elif v is mapping -%}
    {{ "{" }}{% for k, item in v | items %}{{ (k if n.bare_keys else value(k, n, true)) ~ n.colon
      ~ value(item, n, true) ~ ("" if loop.last else n.comma) }}{% endfor %}{{ "}" }}
  {%- elif v is iterable -%}
    [{% for item in v %}{{ value(item, n, true) ~ ("" if loop.last else n.comma) }}{% endfor %}]
  {%- else -%}{{ n[v | tojson] if v is none or v is boolean else v | tojson }}{%- endif -%}
{%- endmacro -%}
{%- macro parameters(arguments, p) -%}
  {%- for key, v in arguments | items -%}
    {%- set around = p.string if v is string else p.other -%}
    {%- set n = f.notation if v is iterable and v is not string else p.scalars -%}
    {{ p.before_key ~ key ~ around[0] ~ value(v, n, false) ~ around[1] }}
    {{- "" if loop.last else p.between }}
  {%- endfor -%}
{%- endmacro -%}
{%- macro filled(text, made, number) -%}
  {{ text | replace("«number»", number) | replace("«id»", made.id)
    | replace("«name»", made.function.name) }}
{%- endmacro -%}
<|role|>tools{{ "\n" ~ tools | tojson }}<|end|>
{%- for m in messages -%}
  <|role|>{{ m.role ~ "\n" ~ m.content ~ (f.before_calls if m.tool_calls else "") }}
  {%- for made in m.tool_calls or [] -%}
    {%- set arguments, number = made.function.arguments, loop.index0 + f.first_number -%}
    {{ filled(f.before_name ~ "«name»", made, number) }}
    {%- if f.parameters and not arguments -%}{{ filled(f.no_arguments, made, number) }}
    {%- else -%}
      {{ filled(f.after_name, made, number) }}
      {{- parameters(arguments, f.parameters) if f.parameters
        else value(arguments, f.notation, true) }}
      {{- f.after_arguments }}
    {%- endif -%}
    {{ f.after_calls if loop.last else f.between_calls }}
  {%- endfor -%}
  {{ f.end_of_calls if m.tool_calls else "<|end|>" }}
{%- endfor -%}
{{ "<|role|>assistant\n" if add_generation_prompt }}"""
# A real vocabulary has tokens that join these to a name or a value: `=get`, `.get`, `":`, `>\n`.
_MERGING = [
    ("<fn=", ">\n", "\n</fn>"),
    ("<|a|>tools.", "<|b|>", "."),
    ('<use>{"', '": ', "}</use>"),
]
START = TurnStart("<|role|>assistant\n")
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


@cache
def tokenizer_with(words):
    # In a real vocabulary a call's markers are ordinary text, so that they merge with the rest.
    special = SPECIAL[:3] if words == "granite" else SPECIAL
    entry = Entry("drawn", "drawn", "", special, [], {"eos_token": "<|end|>"})
    return entry.tokenizer(words_of(support.tokenizer(words)))


@st.composite
def call_formats(draw):
    form = draw(formats())
    # After another token, no template can show at which of the two a model stops.
    if "<|" not in form.after_calls and draw(st.booleans()):
        form = replace(form, end_of_calls="<|wait|>")
    if draw(st.booleans()):
        before, after, end = draw(st.sampled_from(_MERGING))
        form = replace(form, before_name=before, after_name=after, after_arguments=end)
        form = replace(form, no_arguments=form.parameters and after + end)
    return form


def source_of(form):
    return f"{{%- set f = {json.loads(json.dumps(asdict(form)))!r} -%}}{_SOURCE}"


def turn_text(form, calls, text=""):
    """What the format's template writes for a turn, through its end."""
    made = [
        {"id": f"call0000{n}", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments) in enumerate(calls)
    ]
    message = {"role": "assistant", "content": text, "tool_calls": made}
    written = tokenizer_with("bytes").apply_chat_template(
        [message], chat_template=source_of(form), tokenize=False
    )
    return written.partition("<|role|>assistant\n")[2]


def unruly(rng, wanted, allowed):
    """Yields the tokens of a model that copies stretches of the `wanted` ids, and slips.

    Chance alone would never spell a closer. `allowed()` gives a flag for each token.
    """
    at = 0
    for step in range(600):
        flags = allowed()
        assert flags.any(), "a dead end"
        if at >= len(wanted) or not flags[wanted[at]] or rng.random() < 0.03:
            places = [place for place, token in enumerate(wanted) if flags[token]]
            if not places or rng.random() < 0.3 - step / 1000:
                yield int(rng.choice(flags.nonzero()[0]))
                continue
            at = rng.choice(places)
        yield wanted[at]
        at += 1
