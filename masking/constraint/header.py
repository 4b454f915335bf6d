"""Finding the last assistant turn in a sequence of ids."""

from typing import NamedTuple

from masking.constraint.tokens import Ids
from masking.errors import MaskingError
from masking.tokenizer.vocabulary import Vocabulary


class Span(NamedTuple):
    """Where a header begins, and where the turn after it does."""

    header: int
    turn: int
    spill: bytes
    """The turn's first bytes, if the tokenizer merged them into the header's last token."""


class Header:
    """The assistant header: a control token, which text can't forge, and then given bytes."""

    def __init__(self, text: str, vocabulary: Vocabulary) -> None:
        self._text = text
        self._vocabulary = vocabulary
        self._spellings = (text.encode(), vocabulary.as_tokenized(text).encode())
        openers = (i for i in vocabulary.control if vocabulary.pieces[i])
        self.anchor = max(
            (i for i in openers if self._spellings[0].startswith(vocabulary.pieces[i])),
            key=lambda i: len(vocabulary.pieces[i]),
        )

    def locate(self, ids: Ids) -> Span:
        for at in reversed((ids == self.anchor).nonzero()[0].tolist()):
            text = b""
            for turn, token in enumerate(ids[at : at + len(self._spellings[1])].tolist(), at + 1):
                text += self._vocabulary.decode([token])
                for spelling in self._spellings:
                    if text.startswith(spelling):
                        return Span(at, turn, text[len(spelling) :])
        raise self.missing()

    def missing(self) -> MaskingError:
        return MaskingError(
            f"These ids have no assistant header ({self._text!r}) to start the turn from. Pass "
            "the whole sequence, built by mask.prompt(...) or with add_generation_prompt=True. "
            "An assistant model needs the same tokenizer as the main one, and inputs_embeds "
            "needs input_ids beside it."
        )
