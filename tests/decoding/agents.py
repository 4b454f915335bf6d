"""Agents that share one back end, in a seeded random order, each checked against a cold run."""

import random

import pytest

from masking import Conversation, ToolMask
from tests import support
from tests.decoding.models import TOKENIZER, ask, words
from tests.decoding.talk import CALLS, NAMES, reopened

_, _LOOP, _REST = support.TEMPLATE_WITH_EMPTY_THINK.partition("{% for m in messages %}")
TOOLS_FIRST = (
    "{% if tools %}<|im_start|>system\n{% for t in tools %}{{ t | tojson }}\n{% endfor %}"
    "<|im_end|>\n{% endif %}" + _LOOP + _REST
)
_OPTIONS = {"max_new_tokens": 30, "logprobs": True}


def mask_with(template):
    return ToolMask(TOKENIZER, list(map(support.tool, NAMES)), template=template, focus=True)


def run_agents(model, fresh, mask, seed, *, rounds, rounding):
    """With one layer, a splice is exact. Gives the turns."""
    dice, system, turns = random.Random(seed), words("system", 700), []

    def text(agent=None):
        most = max(1, (agent.room - 120) // 2) if agent else 250
        return words(dice.random(), min(most, dice.choice([10, 40, 250])))

    def anew():
        return Conversation(model, mask, system=system, messages=ask(text()))

    batch = [[{"role": "system", "content": system}, *ask(text())] for _ in range(2)]
    mask.generate(model, batch, dice.choices(CALLS, k=2), max_new_tokens=1)
    agents = [anew() for _ in range(4)]
    for _ in range(rounds):
        agents[dice.randrange(4)] = dice.choice(agents).fork()
        agents = [one if one.room > 160 else anew() for one in agents]
        choices = dice.choices(CALLS, k=4)
        colds = [reopened(agent, fresh, mask) for agent in agents]
        streams = [one.stream(c, **_OPTIONS) for one, c in zip(agents, choices, strict=True)]
        for stream in dice.sample(streams, 4):
            next(stream)
        for agent, choice, stream, cold in zip(agents, choices, streams, colds, strict=True):
            turns.append(turn := list(stream)[-1])
            expected = cold.step(choice, **_OPTIONS)
            for ours, theirs in zip(turn.logprobs, expected.logprobs, strict=True):
                if ours.token != theirs.token:  # A near tie.
                    break
                assert ours.raw == pytest.approx(theirs.raw, abs=rounding)
            for call in turn.calls:
                agent.observe(call, text(agent))
            if not turn.calls or dice.random() < 0.3:
                agent.add_user(text(agent))
    return turns
