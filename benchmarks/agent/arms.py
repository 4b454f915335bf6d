"""The ways to run a task. Each is greedy, and has to make exactly one call at each step."""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
import xgrammar
from transformers import DynamicCache
from xgrammar.contrib.hf import LogitsProcessor

from benchmarks.agent.workload import Step, Task, as_function
from benchmarks.hallucination.cases import Json
from benchmarks.hallucination.peers import CLOSE, OPEN, structural_tag
from masking import Choice, Conversation, ToolMask
from masking.tokenizer.vocabulary import shared_length

LIMIT = 128


class Reply(NamedTuple):
    call: Json | None
    computed: int
    """Tokens of the prompt that no cache held."""
    written: int


Ask: TypeAlias = Callable[[list[Json], Step], Reply]


def choice_of(step: Step) -> Choice:
    return Choice.specified(step.names, max_calls=1)


def ours(model: Any, tokenizer: Any, task: Task, focus: bool) -> Iterator[Reply]:
    mask = ToolMask(tokenizer, task.catalog, focus=focus)
    conversation = Conversation(model, mask, system=task.system)
    for step in task.steps:
        conversation.add_user(step.request)
        turn = conversation.step(choice_of(step), max_new_tokens=LIMIT, do_sample=False)
        call = None
        for made in turn.calls:
            conversation.observe(made, step.result)
            call = {"name": made.name, "arguments": made.arguments}
        tokens = conversation.stats.steps[-1]
        yield Reply(call, tokens.computed, tokens.written)


def chat(ask: Ask, task: Task) -> Iterator[Reply]:
    """The loop that a peer's user writes. A request that got no call is left unanswered."""
    messages: list[Json] = [{"role": "system", "content": task.system}]
    for number, step in enumerate(task.steps):
        messages.append({"role": "user", "content": step.request})
        reply = ask(messages, step)
        if reply.call:
            arguments = json.dumps(reply.call["arguments"], ensure_ascii=False)
            function = {"name": reply.call["name"], "arguments": arguments}
            call = {"id": f"call_{number}", "type": "function", "function": function}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": step.result})
        yield reply


def read_call(text: str) -> Json | None:
    """The first call in a turn's text, if it is whole."""
    try:
        call = json.loads(text.partition(OPEN)[2].partition(CLOSE)[0])
    except ValueError:
        return None
    return call if isinstance(call, dict) and {"name", "arguments"} <= call.keys() else None


class Xgrammar:
    """`model.generate` with xgrammar's own processor, at its quickest.

    The prompt always lists the whole catalog and only the grammar changes, so its cache holds.
    """

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model, self._tokenizer = model, tokenizer
        size = model.config.vocab_size
        self._vocabulary = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=size)

    def run(self, task: Task) -> Iterator[Reply]:
        compiler = xgrammar.GrammarCompiler(self._vocabulary, max_threads=torch.get_num_threads())
        cache, cached = DynamicCache(config=self._model.config), list[int]()
        tools = list(map(as_function, task.catalog))

        def ask(messages: list[Json], step: Step) -> Reply:
            prompt = self._tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=True
            )["input_ids"]
            kept = shared_length(cached, prompt[:-1])
            if kept < len(cached):
                cache.crop(kept - len(cached))
            tag = json.dumps(structural_tag(step.tools, "specified"))
            ids = torch.tensor([prompt], device=self._model.device)
            (output,) = self._model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                cache=cache,
                logits_processor=[LogitsProcessor(compiler.compile_structural_tag(tag))],
                max_new_tokens=LIMIT,
                do_sample=False,
            ).tolist()
            cached[:] = output[:-1]
            turn = output[len(prompt) :]
            return Reply(read_call(self._tokenizer.decode(turn)), len(prompt) - kept, len(turn))

        yield from chat(ask, task)
