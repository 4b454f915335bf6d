"""Conversations with a model that follows a script."""

from functools import cache

import torch

from benchmarks.cache.scripted import Script
from masking import Conversation, ToolMask, Workspace
from tests import support
from tests.support import TOOLS, call, tiny_model

OPEN = call("browser_open", {"url": "https://example.com"})
SCROLL = call("browser_scroll", {"direction": "down"})
CLOSE = call("browser_close", {})
RUN = call("shell_run", {"command": "ls"})


@cache
def plain_mask(kind="bytes"):
    return ToolMask(support.tokenizer(kind), TOOLS)


def mask_for(workspace, kind="bytes"):
    workspace = workspace if isinstance(workspace, Workspace) else Workspace(workspace)
    return ToolMask(support.tokenizer(kind), [*TOOLS, *workspace.tools])


def scripted(*turns, mask=None, ask="Go.", **options):
    """A conversation whose model writes these turns, over and over."""
    workspace = options.get("workspace")
    mask = mask or (mask_for(workspace) if workspace else plain_mask())
    model = tiny_model(mask._tokenizer, max_position_embeddings=200_000)
    model.script = Script(model, mask, turns)
    conversation = Conversation(model, mask, **options)
    if ask:
        conversation.add_user(ask)
    return conversation


def act(conversation, result="ok", choice=None, **options):
    """Take a step, and give each of its calls this result."""
    turn = conversation.step(choice, **options)
    for made in turn.calls:
        conversation.observe(made, result)
    return turn


def text_of(conversation):
    return conversation._mask._vocabulary.decode(conversation.ids).decode(errors="replace")


def results(conversation):
    return [message["content"] for message in conversation.messages if message["role"] == "tool"]


def snapshot(conversation):
    c = conversation
    return c.ids, c.messages, c.pending, c.state, c.stats


def count_inputs(model):
    """A list that gets the number of tokens in each forward pass."""
    counts = []
    model.get_input_embeddings().register_forward_hook(lambda _, a, __: counts.append(a[0].numel()))
    return counts


def assert_step_is_fresh(conversation, choice="none", tokens=8):
    """The next greedy step equals transformers' own, from an empty cache over the same ids."""
    model, mask = conversation._model, conversation._mask
    turn = conversation.step(choice, max_new_tokens=tokens, do_sample=False)
    start = conversation.stats.steps[-1].computed + conversation.stats.steps[-1].reused
    prompt = conversation.ids[:start] + list(mask._bind(choice).prefill)
    fresh = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        logits_processor=[mask.processor(choice)],
        max_new_tokens=tokens,
        do_sample=False,
    )
    assert turn.ids == fresh[0, start:].tolist()
    return turn
