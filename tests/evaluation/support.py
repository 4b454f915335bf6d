"""Cases, and a model that wants a known turn for each request."""

from functools import partial

import torch

from masking import Local, evaluate
from masking.mask import parts_of
from tests.decoding.models import MASK, shared
from tests.faithful.models import Wants, pretend
from tests.support import TOOLS

OPEN = {"name": "browser_open", "arguments": {"url": "a.com"}}
KILL = {"name": "shell_kill", "arguments": {"pid": 42}}


def case(request="Go", **fields):
    return {"messages": [{"role": "user", "content": request}], "tools": TOOLS, **fields}


def scripted(script, mask=MASK, backend=None):
    """A back end that answers each request of `script` with its text, or its texts in order.

    One that is given still runs its own model too. `fed` has the length of each chunk.
    """
    parts = parts_of(mask)
    wants = {
        request.encode(): Wants(mask, *([texts] if isinstance(texts, str) else texts))
        for request, texts in script.items()
    }
    forward = backend and backend.runner.forward
    backend = backend or Local(shared("full", parts.tokenizer, num_hidden_layers=1))
    forward = forward or partial(pretend, width=backend.runner.width)

    def steered(chunks):
        outputs = forward(chunks)
        for (cache, ids, keep), logits in zip(chunks, outputs, strict=True):
            steered.fed.append(len(ids))
            if keep:
                start = parts.compiled.header.locate(torch.tensor(cache.ids).numpy()).turn
                prompt = parts.vocabulary.decode(cache.ids[:start])
                model = wants[max(wants, key=prompt.rfind)]
            for back in range(keep):
                wanted = model.logits(cache.ids[start : len(cache) - back])
                logits[-1 - back] = -1.0
                logits[-1 - back, : len(wanted)] = wanted
        return outputs

    steered.fed, backend.runner.forward = [], steered
    return backend


def run(script, cases, **keywords):
    return evaluate(scripted(script), cases, mask=MASK, **{"max_new_tokens": 200} | keywords)


def reasons(report, arm):
    return [row["reason"] for row in report.where(arm=arm).rows]


def judged(text, **fields):
    """The row of a turn that a model wrote with no mask."""
    return evaluate(None, [case(**fields)], mask=MASK, arms={"own": lambda _: text}).rows[0]
