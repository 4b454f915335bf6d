"""The engines that match a tool's arguments."""

from masking.chat.vocabulary import Vocabulary
from masking.grammar.engine import Engine, Frame


def make_engine(
    name: str | None, vocabulary: Vocabulary, frame: Frame, *, key_order: str, extra_keys: bool
) -> Engine:
    """The engine called `name`."""
    from masking.grammar.engines.guidance import GuidanceEngine

    return GuidanceEngine(vocabulary, frame)
