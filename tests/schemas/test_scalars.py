"""Numbers, strings, patterns and formats, against Python's own reading of them."""

import json
import math
import random
import re
import sys
from fractions import Fraction

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from masking import Choice, ToolMask
from tests import strategies, support
from tests.drive import random_walk
from tests.schemas.probe import Argument

finite = st.floats(allow_nan=False, allow_infinity=False)
numbers = finite | st.floats(-9, 9) | st.integers(-2000, 2000) | st.integers(-(2**70), 2**70)


@settings(phases=[Phase.explicit, Phase.generate])  # Shrinking four floats takes minutes.
@given(numbers, numbers, st.booleans(), st.booleans(), st.booleans())
@example(0, 1, True, True, False)
@example(0, 2**256 - 1, False, False, True)
@example(-0.5, 2**63 - 1, False, False, True)
@example(1e-07, 1e22, False, True, False)
def test_bounds_are_exact(a, b, open_low, open_high, integer):
    low, high = sorted([a, b])
    schema = {
        "type": "integer" if integer else "number",
        "exclusiveMinimum" if open_low else "minimum": low,
        "exclusiveMaximum" if open_high else "maximum": high,
    }
    probe, oracle = Argument(schema), strategies.validator(schema)
    near = [int(end) + step for end in (low, high, 0) for step in (-1, 0, 1) if abs(end) < 1e199]
    if not integer:
        near += [math.nextafter(end, to) for end in (low, high) for to in (-1e308, end, 1e308)]
        near += [low / 2 + high / 2, -0.0]
    assert [n for n in near if probe.takes(n) != oracle.is_valid(n)] == []
    for seed in range(0 if probe.gaps else 6):
        assert oracle.is_valid(probe.sample(seed, haste=0))


def test_numbers_may_be_long_but_are_finite():
    probe = Argument({"type": "number"})
    written = [1e-07, 1e20, 1.0, -0.0, 5e-324, -sys.float_info.max, 2**128, 0.00012345678901234567]
    assert all(map(probe.takes, written)) and probe.takes_text("12.5E3")
    assert probe.takes(2**512) and probe.takes_text("0." + "0" * 30 + "1" * 30)
    bad = ["1e999", "1.8e308", "01", "1.", ".5", "+1", "NaN", "-"]
    assert [text for text in bad if probe.takes_text(text)] == []


def test_a_decimal_that_would_round_onto_an_open_bound_is_masked():
    probe = Argument({"exclusiveMinimum": 0, "exclusiveMaximum": 1})
    assert not probe.takes_text("0." + "9" * 20) and not probe.takes_text("1e-400")


def test_an_integer_is_written_without_a_fraction():
    probe = Argument({"type": "integer"})
    assert probe.takes(2) and not probe.takes(2.0) and probe.accepts(2.0)


@pytest.mark.parametrize(
    "step", [2, 7, 60, 1000, 1024, 9973, 0.5, 0.25, 1.5, 0.01, 0.0001, 0.05, 0.125]
)
@pytest.mark.parametrize(
    "bounds", [{}, {"exclusiveMinimum": 0}, {"minimum": -3.3, "maximum": 20500.5}]
)
def test_multiples(step, bounds):
    probe = Argument({"type": "number", "multipleOf": step, **bounds})
    rng, unit = random.Random(0), Fraction(str(step))
    values = [float(rng.randrange(-9, 10 ** rng.randint(1, 6)) * unit / 2) for _ in range(40)]
    values += [int(value) for value in values]
    assert probe.gaps == [] and any(map(probe.accepts, values))
    assert [value for value in values if probe.takes(value) != probe.accepts(value)] == []
    assert all(probe.accepts(probe.sample(seed, haste=0)) for seed in range(8))


def test_multiples_are_decimal():
    probe = Argument({"multipleOf": 0.01})
    assert probe.accepts(0.07) and not probe.accepts(0.075)


def test_escapes():
    probe = Argument({"type": "string", "maxLength": 1})
    good = [r'"\u00E9"', r'"\/"', '"\x7f"', r'"\u0001"', r'"\ud83d\ude00"', r'"\u0061"']
    bad = [r'"\ud83d"', r'"\ude00"', r'"\ud83d\u0041"', '"\t"', r'"\x41"', r'"\u12"']
    assert [text for text in good + bad if probe.takes_text(text)] == good
    for schema in ({"pattern": "^[é😀]+$"}, {"enum": ["é😀"]}):
        assert Argument(schema).takes_text(json.dumps("é😀"))


def _pattern(rng, depth=2):
    def atom():
        if depth and rng.random() < 0.3:
            opener = rng.choice(["(", "(?:", "(?=", "(?!"])
            group = f"{opener}{_pattern(rng, depth - 1)})"
            return group if opener in ("(?=", "(?!") else group + times()
        if rng.random() < 0.15:
            return rng.choice(["^", "$", "^", "$", r"\b", "(?<=a)"])
        return rng.choice(["a", "b", ".", r"\d", r"\W", "[^a]", r"[\s1-]", '"', r"\\"]) + times()

    def times():
        return rng.choice(["", "", "", "*", "+", "?", "{2}", "{1,2}?"])

    branches = range(rng.choice([1, 1, 2]))
    return "|".join("".join(atom() for _ in range(rng.randint(1, 3))) for _ in branches)


@pytest.mark.parametrize("seed", range(60))
def test_patterns_agree_with_re(seed):
    rng = random.Random(seed)
    source = _pattern(rng)
    probe = Argument({"pattern": source})
    for _ in range(40):
        text = "".join(rng.choices('aab1 "\\', k=rng.randrange(5)))
        matches = re.search(source, text) is not None
        assert probe.accepts(text) == matches, (source, text)
        assert probe.takes(text) == matches or (probe.gaps and not matches), (source, text)


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        (r"^\d$", "1", "٣"),
        (r"^a$", "a", "a\n"),
        (r"^\p{Lu}\P{L}$", "É1", "é1"),
        (r"^(?<year>\d{4})\u{2D}\cJ[^]$", "2020-\n\n", "2020-\n"),
        (r"^[\w-.]+{x}\/$", "a-.{x}/", "a,{x}/"),
        (r"^\uD83D\uDE00$", "😀", "😁"),
    ],
)
def test_patterns_are_ecmas(source, good, bad):
    probe = Argument({"pattern": source})
    assert probe.takes(good) and probe.accepts(good) and not probe.gaps
    assert not probe.takes(bad) and not probe.accepts(bad)


def test_another_dialect_is_relaxed_and_validated():
    probe = Argument({"pattern": "(?i)^yes$"})
    assert [gap.keyword for gap in probe.gaps] == ["pattern"]
    assert probe.takes("YES") and probe.accepts("YES") and not probe.accepts("no")


def test_long_repeats_are_kept_unless_they_blow_up():
    sources = r"^([a-z]{1,63}\.){1,20}$", "[a-z]{1,255}", "^(a{1,99}){1,99}$"
    gaps = [Argument({"type": "string", "pattern": source}).gaps for source in sources]
    assert [[gap.keyword for gap in each] for each in gaps] == [[], [], ["pattern"]]


FORMATS = {
    "date": (
        ["2024-02-29", "2000-02-29"],
        ["2023-02-29", "1900-02-29", "2024-04-31", "0000-01-01"],
    ),
    "time": (["23:59:59.5Z", "00:00:00-08:00"], ["24:00:00Z", "12:00:00"]),
    "date-time": (["2031-03-09t06:45:00.250z"], ["2031-02-30T06:45:00Z", "2031-03-09 06:45:00Z"]),
    "duration": (["P1Y2M3DT4H5M6S", "PT1H30S", "P2W"], ["P", "PT", "P1H"]),
    "email": (["a.b+c@d-e.org", '"a b"@[127.0.0.1]'], ["a", "a..b@c", "a@b c"]),
    "idn-email": (["é@日本.jp"], ["é"]),
    "hostname": (["a-b.example.com"], ["-a", "a_b", "a" * 64, ".".join(["a" * 60] * 5)]),
    "ipv4": (["10.0.255.1"], ["256.0.0.1", "01.0.0.1", "1.1.1"]),
    "ipv6": (["::", "1::8", "::ffff:1.2.3.4", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2", "12345::"]),
    "uuid": (["123E4567-e89b-12d3-a456-426614174000"], ["123e4567e89b12d3a456426614174000"]),
    "uri": (["http://u:p@[::1]:80/a//b?c=%20#d", "mailto:a@b", "file:///a"], ["/a", "http://a b"]),
    "uri-reference": (["", "../a", "//a/b", "#c", "a:b"], ["a b", "\\a", "%zz"]),
    "iri": (["http://é.com/日本"], ["/é"]),
    "iri-reference": (["/é"], ["é é"]),
    "uri-template": (["/a/{b}{?c,d*}{e:3}"], ["/{a", "{}"]),
    "json-pointer": (["", "/a~0/~1"], ["a", "/~2"]),
    "relative-json-pointer": (["0#", "1/a"], ["/a", "01"]),
}


@pytest.mark.parametrize("name", FORMATS)
def test_formats(name):
    schema = {"type": "string", "format": name}
    (good, bad), probe = FORMATS[name], Argument(schema)
    assert probe.gaps == []
    assert [text for text in good + bad if probe.takes(text)] == good
    assert [text for text in good + bad if probe.accepts(text)] == good
    samples = [probe.sample(seed, haste=0.05) for seed in range(12)]
    assert [text for text in samples if not strategies.validator(schema).is_valid(text)] == []


def test_an_unknown_format_is_an_annotation():
    probe = Argument({"type": "string", "format": "colour"})
    assert probe.gaps == [] and probe.takes("?") and probe.accepts("?")


@pytest.mark.parametrize("character", ["\x04", "\U00040000"])
def test_a_character_that_the_vocabulary_lacks_is_escaped(character, smol):
    key, choice = f"k{character}", Choice.required(max_calls=1)
    mask = ToolMask(smol, [support.tool("f", {key: {"const": character}}, [], minProperties=1)])
    (call,) = mask.parse(random_walk(mask, choice, seed=0), choice).calls
    assert call.arguments == {key: character}
