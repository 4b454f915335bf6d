"""A model that wants one turn, falls back on others where it is overruled, and is else lost."""

from functools import partial

import torch

from masking import Local, ToolMask
from masking.mask import parts_of
from tests.decoding.models import TOKENIZER, shared
from tests.support import ASK, tool


def pretend(chunks, width):
    for cache, ids, _ in chunks:
        cache.ids += ids
    return [torch.zeros(keep, width) for *_, keep in chunks]


class Wants:
    """Gives the logits after any turn so far. `texts` are whole turns, the most wanted first.

    It spells out a control token that isn't a text's last, unless it `forges`.
    """

    def __init__(self, mask, *texts, messages=ASK, strength=40.0, forges=False):
        self.mask, self.messages, self._strength = mask, messages, strength
        self._vocabulary, self._end = parts_of(mask).vocabulary, parts_of(mask).compiled.end
        self._forges = forges
        self._texts = [text.encode() for text in texts]
        self._tokenizer, self.passes = parts_of(mask).tokenizer, 0
        self._closers = [self._end, *(self._vocabulary.byte_tokens[byte] for byte in b'"]}')]

    def logits(self, turn):
        said, logits = self._vocabulary.decode(turn), torch.zeros(len(self._tokenizer))
        logits[self._closers] = 0.5  # Too little for a wish, and enough to end a lost turn.
        for rank, text in reversed(list(enumerate(self._texts))):
            if text.startswith(said):
                logits[self._first(text[len(said) :])] = self._strength - 10 * rank
        return logits

    def on(self, backend=None, choice="auto"):
        """A back end with this model's logits. One that is given still runs its own model too."""
        is_given = backend is not None
        backend = backend or Local(shared("full", self._tokenizer, num_hidden_layers=1))
        start = self.mask.prompt(self.messages, choice, prefill=False)["input_ids"].shape[1]
        forward = (
            backend.runner.forward if is_given else partial(pretend, width=backend.runner.width)
        )

        def steered(chunks):
            self.passes += 1
            outputs = forward(chunks)
            for (cache, _, keep), logits in zip(chunks, outputs, strict=True):
                for back in range(keep):
                    wanted = self.logits(cache.ids[start : len(cache) - back])
                    logits[-1 - back] = torch.nn.functional.pad(
                        wanted, (0, logits.shape[-1] - len(wanted))
                    )
            return outputs

        backend.runner.forward = steered
        return backend

    def generate(self, choice="auto", max_new_tokens=400, **options):
        model = self.on(choice=choice)
        return self.mask.generate(
            model, self.messages, choice, max_new_tokens=max_new_tokens, **options
        )

    def processed(self, choice="auto"):
        """The turn of a greedy loop with the logits processor."""
        ids = self.mask.prompt(self.messages, choice)["input_ids"]
        start = self.mask.prompt(self.messages, choice, prefill=False)["input_ids"].shape[1]
        processor = self.mask.processor(choice)
        while ids.shape[1] < start + 400 and ids[0, -1] not in parts_of(self.mask).compiled.ends:
            scores = processor(ids, self.logits(ids[0, start:].tolist())[None])
            ids = torch.cat([ids, scores.argmax(-1, keepdim=True)], dim=1)
        return self.mask.parse(ids, choice)

    def _first(self, rest):
        if not rest:
            return self._end
        for token in self._vocabulary.control:
            piece = self._vocabulary.pieces[token]
            if piece and (rest == piece or (self._forges and rest.startswith(piece))):
                return token
        return self._vocabulary.encode(rest[:200])[0]


def mask_of(properties, required=None, tokenizer=TOKENIZER, **options):
    """A mask of the one tool `f`."""
    return ToolMask(tokenizer, [tool("f", properties, required)], **options)


def raw_call(arguments, name="f"):
    """A Hermes call whose arguments are given as text."""
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def made(turn):
    return [(call.name, call.arguments) for call in turn.calls]


def reasons(turn):
    return [rejected.reason for rejected in turn.rejected]
