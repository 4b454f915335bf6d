"""Conversations with a model that follows a script."""

from functools import cache

import torch

from benchmarks.cache.scripted import Script
from masking import Conversation, ToolMask, Workspace
from tests import support
from tests.decoding.models import encode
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


def following(*turns, mask=None, tokenizer=None):
    """A model that writes these turns, over and over."""
    model = tiny_model(tokenizer or support.tokenizer("bytes"), max_position_embeddings=200_000)
    Script(model, mask or plain_mask(), turns)
    return model


def scripted(*turns, mask=None, tokenizer=None, ask="Go.", **options):
    """A conversation with such a model. A mask for another tokenizer than "bytes" comes with it."""
    workspace = options.get("workspace")
    mask = mask or (mask_for(workspace) if workspace else plain_mask())
    conversation = Conversation(following(*turns, mask=mask, tokenizer=tokenizer), mask, **options)
    if ask:
        conversation.add_user(ask)
    return conversation


def act(conversation, result="ok", choice=None, **options):
    """Take a step, and give each of its calls this result."""
    turn = conversation.step(choice, **options)
    for made in turn.calls:
        conversation.observe(made, result)
    return turn


def text_of(conversation, kind="bytes"):
    return support.tokenizer(kind).decode(conversation.ids)


def next_prompt(conversation, mask=None):
    """The template's own ids for the conversation's messages, through the assistant header."""
    inputs = (mask or plain_mask()).prompt(conversation.messages, "auto", prefill=False)
    return inputs["input_ids"][0].tolist()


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


def assert_step_is_fresh(conversation, model, mask, choice="none", tokens=8):
    """The next greedy step equals transformers' own, from an empty cache over the same ids."""
    turn = conversation.step(choice, max_new_tokens=tokens, do_sample=False)
    start = conversation.stats.steps[-1].computed + conversation.stats.steps[-1].reused
    prompt = conversation.ids[:start] + encode(mask.prefill(choice))
    fresh = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        logits_processor=[mask.processor(choice)],
        max_new_tokens=tokens,
        do_sample=False,
    )
    assert turn.ids == fresh[0, start:].tolist()
    return turn
