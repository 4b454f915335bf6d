"""A mask over a template of any family, driven through its public names."""

import torch

from masking import ToolMask
from tests.support import ASK


class Turns:
    """Puts a model's turns through a mask. A turn is ids, or text for the tokenizer to split."""

    def __init__(self, tokenizer, tools, **options):
        self.tokenizer, self.mask = tokenizer, ToolMask(tokenizer, tools, **options)

    def ids(self, turn):
        is_text = isinstance(turn, str)
        return self.tokenizer.encode(turn, add_special_tokens=False) if is_text else list(turn)

    def spelled_out(self, text):
        """`text` in ordinary tokens, even where it is a marker."""
        return [token for character in text for token in self.ids(character)]

    def prompt(self, choice="auto", messages=ASK, prefill=False):
        return self.mask.prompt(messages, choice, prefill=prefill)["input_ids"][0].tolist()

    def blocked(self, turn, choice="auto"):
        """The turn's text through the first token that the mask bans, or None if all pass."""
        ids = self.ids(turn)
        allowed = self.mask.allowed(self.prompt(choice) + ids, choice)[-len(ids) :]
        banned = (~allowed[torch.arange(len(ids)), ids]).nonzero()[:, 0].tolist()
        return self.tokenizer.decode(ids[: banned[0] + 1]) if banned else None

    def next_tokens(self, start, choice="auto"):
        """The texts of the tokens that may follow the start of a turn."""
        allowed = self.mask.allowed([*self.prompt(choice), *self.ids(start), 0], choice)[-1]
        return {self.tokenizer.decode([token]) for token in allowed.nonzero()[:, 0].tolist()}

    def parse(self, turn, choice="auto"):
        return self.mask.parse(self.prompt(choice) + self.ids(turn), choice)

    def calls(self, turn, choice="auto"):
        """The names and arguments in a turn that passes the mask."""
        assert self.blocked(turn, choice) is None
        parsed = self.parse(turn, choice)
        assert not parsed.rejected, parsed
        return [(call.name, call.arguments) for call in parsed.calls]
