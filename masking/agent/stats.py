"""What a conversation's steps cost."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from masking.turn import Turn

Way: TypeAlias = Literal["splice", "exact"]


@dataclass(frozen=True)
class Tokens:
    """The token counts of one step, or of several."""

    computed: int
    """Prompt tokens that had to go through the model."""
    reused: int
    """Prompt tokens that the cache held."""
    written: int
    """Tokens of the model's own turn, the prefill included."""
    focus: Way | None = field(default=None, kw_only=True)
    """Under focus, "splice" if a history that was computed under other tools was reused."""

    @property
    def hit_rate(self) -> float:
        """The share of prompt tokens that the cache held."""
        return self.reused / (self.reused + self.computed) if self.reused else 0.0

    def cost(self, cached: float = 0.30, uncached: float = 3.00, written: float = 0.0) -> float:
        """The bill, at these prices per million tokens. By default it is for input only."""
        return (self.reused * cached + self.computed * uncached + self.written * written) / 1e6


@dataclass(frozen=True)
class Compaction:
    """One rewrite of history."""

    step: int
    """The index in `Stats.steps` of the step that came next, and paid for it."""
    swapped: int
    """How many results became references."""
    tokens_before: int
    tokens_after: int


@dataclass(frozen=True, repr=False)
class Stats(Tokens):
    """A conversation's totals, and the steps and compactions behind them."""

    steps: tuple[Tokens, ...]
    compactions: tuple[Compaction, ...]

    def __repr__(self) -> str:
        return (
            f"<{len(self.steps):,} steps: {self.computed:,} tokens computed, {self.reused:,} "
            f"reused, {self.written:,} written; hit rate {self.hit_rate:.1%}, "
            f"cost ${self.cost():.4f}, compactions {len(self.compactions)}"
            f"{f', focus {self.focus}' if self.focus else ''}>"
        )


def spent_on(turn: Turn, focus: bool) -> Tokens:
    """What the step that gave `turn` cost."""
    assert turn.usage, "Only a turn that was parsed, and not generated, has no usage."
    reused = turn.usage.cached_tokens
    way: Way | None = "splice" if turn.usage.spliced else "exact" if focus else None
    return Tokens(turn.usage.prompt_tokens - reused, reused, len(turn.ids), focus=way)


def total(steps: tuple[Tokens, ...], compactions: tuple[Compaction, ...] = ()) -> Stats:
    """Add up `steps`."""
    ways = {step.focus for step in steps}
    return Stats(
        focus="splice" if "splice" in ways else "exact" if "exact" in ways else None,
        computed=sum(step.computed for step in steps),
        reused=sum(step.reused for step in steps),
        written=sum(step.written for step in steps),
        steps=steps,
        compactions=compactions,
    )
