"""One schema under one engine, without a turn around it."""

import json
import random
import re
from functools import cached_property

import numpy as np

from masking import Choice, ToolMask, load_tools
from masking.constraint.automaton import make_engine
from masking.constraint.segments import Delimiters
from masking.formats.call_format import HERMES_TAGS
from masking.tokenizer.vocabulary import Vocabulary
from tests import support
from tests.drive import turn_ids

SURROUND = Delimiters(" ", "}\n</tool_call>", ('\n<tool_call>\n{"name":',))


def rejection(mask, name, arguments, choice="auto"):
    """Why a mask on the `bytes` tokenizer rejects this call, or None if it hands the call out."""
    body = json.dumps({"name": name, "arguments": arguments})
    prompt, ids = turn_ids(mask, support.tokenizer("bytes"), f"<tool_call>\n{body}\n</tool_call>")
    turn = mask.parse(prompt + ids, choice)
    return None if turn.calls else turn.rejected[0].message


class Probe:
    def __init__(
        self,
        schema,
        engine="llguidance",
        kind="bytes",
        key_order="any",
        extra_keys=False,
        narrow=None,
    ):
        (self.tool,), self.narrow = load_tools({"name": "t", "parameters": schema}), narrow or {}
        self.vocabulary = Vocabulary.of(support.tokenizer(kind), HERMES_TAGS)
        self.extra_keys = extra_keys
        engine = make_engine(
            engine, self.vocabulary, SURROUND, key_order=key_order, extra_keys=extra_keys
        )
        self.gaps = engine.gaps(self.tool)
        self.grammar = engine.compile(self.tool, self.narrow)

    @cached_property
    def mask(self):
        tokenizer = support.tokenizer("bytes")
        return ToolMask(tokenizer, self.tool, extra_keys=self.extra_keys, engine=None)

    def ids(self, text):
        return self.vocabulary.encode((SURROUND.before + text + SURROUND.after).encode())

    def passes_text(self, text):
        matcher = self.grammar.matcher()
        for token in self.ids(text):
            if not matcher.bitmask()[token >> 3] >> (token & 7) & 1:
                return False
            matcher.consume([token])
        return True

    def passes(self, arguments):
        return self.passes_text(json.dumps(arguments, ensure_ascii=False))

    def problem(self, arguments):
        return rejection(self.mask, "t", arguments, Choice.auto(narrow={"t": self.narrow}))

    def allowed(self, matcher):
        bits = np.unpackbits(np.frombuffer(matcher.bitmask(), np.uint8), bitorder="little")
        tokens = bits[: self.vocabulary.size].nonzero()[0].tolist()
        return [token for token in tokens if token not in self.vocabulary.control]

    def walk(self, seed, haste=0.25):
        """The text of random arguments. The engine alone lets an undeclared key repeat."""
        rng, pieces = random.Random(seed), self.vocabulary.pieces
        matcher, text, plan = self.grammar.matcher(), b"", []
        # Among all the keys of an open object, chance would never hit a required one.
        names = re.findall(
            r'"(\w+")', "".join(re.findall(r'\[".*?\]|"\w+": ', json.dumps(self.tool.parameters)))
        )
        for step in range(3000):
            tokens = self.allowed(matcher)
            assert tokens, f"a dead end after {text!r}"
            if names and text.endswith((b'{"', b', "')) and rng.random() < haste + step / 400:
                plan = [self.vocabulary.byte_tokens[byte] for byte in rng.choice(names).encode()]
            plan = plan if plan and plan[0] in tokens else []
            if plan:
                tokens = [plan.pop(0)]
            elif rng.random() < haste + step / 400:
                closing = [t for t in tokens if pieces[t] in (b"]", b"}")]
                quotes = [t for t in tokens if pieces[t] in (b'"', b' "')]
                tokens = (quotes if len(tokens) > 150 else closing or quotes) or tokens
            token = rng.choice(tokens)
            matcher.consume([token])
            text += pieces[token]
            if SURROUND.after.encode() in text:
                return (
                    text.partition(SURROUND.after.encode())[0]
                    .decode()
                    .removeprefix(SURROUND.before)
                )
        raise AssertionError(f"no end after {text!r}")


class Argument(Probe):
    """A schema as the one argument of a tool."""

    def __init__(self, schema, **options):
        schema = {"$id": "https://example.com/v", **schema} if "#" in str(schema) else schema
        super().__init__(
            {"properties": {"v": schema}, "required": ["v"], "additionalProperties": False},
            **options,
        )

    def takes(self, value):
        return self.passes({"v": value})

    def takes_text(self, text):
        return self.passes_text(f'{{"v": {text}}}')

    def accepts(self, value):
        return self.problem({"v": value}) is None

    def sample(self, seed, haste=0.25):
        return json.loads(self.walk(seed, haste))["v"]
