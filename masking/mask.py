"""`ToolMask`, which wires a tokenizer and a catalog to everything else.

What needs torch is imported where it is used, so that a client of a `Server` can do without.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeAlias

from masking.backends.models import Model, as_backend, load_tokenizer, runner_of
from masking.backends.remote.hosted import tool_choice
from masking.choice import Choice, ChoiceLike, as_choice
from masking.constraint import CompiledCatalog, Constraint
from masking.engine.builder import build_requests, each_request, lay_out
from masking.engine.core import MaskParts, Progress
from masking.engine.outputs import one_sequence, parse_output
from masking.errors import Fixed, MaskingError, check_count, check_flag
from masking.formats.call_format import CallFormat
from masking.prompt.chat import Chat
from masking.prompt.grounding import ungrounded
from masking.prompt.messages import Message, as_list, read_messages
from masking.tokenizer.loaded import as_tokenizer
from masking.tokenizer.vocabulary import Vocabulary, end_ids
from masking.tools.catalog import Catalog, Gap
from masking.tools.deferred import available, loading_text
from masking.tools.definitions import as_tools
from masking.turn import Event, ToolCall, Turn

if TYPE_CHECKING:
    import torch
    from transformers import BatchEncoding, LogitsProcessor, PreTrainedTokenizerBase

    from masking.engine.trace import Trace
    from masking.tools.search import Index

Messages: TypeAlias = Sequence[Mapping[str, Any]]
OneOrMoreChoices: TypeAlias = ChoiceLike | Sequence[ChoiceLike]
AnyIds: TypeAlias = "Sequence[int] | torch.Tensor"


class ToolMask(Fixed):
    """A catalog of tools, ready to be masked for one tokenizer.

    Make one per catalog, and pass a `Choice` at each step. It can be shared between threads and
    pickled.

    Args:
        tokenizer: the model's tokenizer or processor. It is never changed.
        tools: OpenAI, Anthropic or MCP definitions, typed functions or pydantic models, in any mix.
        template: Jinja source, a path, or "hermes", in place of the tokenizer's chat template.
        key_order: "any", or "schema" to fix the order of an object's keys.
        extra_keys: allow keys that an object doesn't list, as JSON Schema does by default.
        strict: validate all schemas now, and refuse any keyword that the mask can't enforce.
        engine: "llguidance", "outlines", or None to mask the names only.
        eos_token_id: ids that end a turn, beside the template's and the tokenizer's own.
        focus: list only a choice's tools in its prompt. A `Conversation` still keeps its cache.
        faithful: reject a call whose tool or values the mask would have to change. With False it
            is the classic mask, which steers to the nearest valid call.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        tools: Any,
        *,
        template: str | os.PathLike[str] | None = None,
        key_order: str = "any",
        extra_keys: bool = False,
        strict: bool = False,
        engine: str | None = "llguidance",
        eos_token_id: int | Sequence[int] | None = None,
        focus: bool = False,
        faithful: bool = True,
    ) -> None:
        check_flag("faithful", faithful)
        check_flag("strict", strict)
        if not isinstance(focus, bool):
            raise MaskingError(f"focus is True or False, not {focus!r:.60}. A choice names tools.")
        tokenizer = as_tokenizer(tokenizer)
        catalog = Catalog(as_tools(tools), extra_keys=extra_keys)
        chat = Chat(tokenizer, catalog.tools, template)
        form = chat.format
        ends = end_ids(tokenizer, (form.end, form.end_of_calls, *form.other_ends), eos_token_id)
        vocabulary = Vocabulary.of(tokenizer, form.tags, ends)
        compiled = CompiledCatalog(catalog, vocabulary, form, ends, engine, key_order)
        self._parts = MaskParts(tokenizer, chat, compiled, focus, faithful)
        self._options: dict[str, Any] = {
            "template": chat.given,
            "key_order": key_order,
            "extra_keys": extra_keys,
            "engine": engine,
            "eos_token_id": ends,
            "focus": focus,
            "faithful": faithful,
        }
        if strict and (gaps := self.check()):
            more = f" (and {len(gaps) - 1} more)" if gaps[1:] else ""
            raise MaskingError(
                f"The mask can't enforce all of {gaps[0]}{more} With strict=False, such keywords "
                "are validated after generation instead."
            )

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], tools: Any, **options: Any) -> ToolMask:
        """A mask for a model on the Hugging Face Hub, in a folder or in a GGUF file."""
        return cls(load_tokenizer(name), tools, **options)

    @property
    def format(self) -> CallFormat:
        """What was read from the template. It prints as a sample call, and whose template it is."""
        return self._parts.chat.format

    def prompt(
        self,
        messages: Messages | Sequence[Messages],
        choice: OneOrMoreChoices,
        *,
        prefill: bool = True,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> BatchEncoding:
        """The chat template's rendering, then the prefill. A batch is padded on the left."""
        from masking.backends.transformers.tensors import left_padded

        check_flag("prefill", prefill)
        turns = (lay_out(self._parts, *turn, template_kwargs) for turn in _turns(messages, choice))
        rows = [[*ids, *(constraint.prefill if prefill else ())] for ids, constraint in turns]
        return left_padded(rows, self._pad)

    def prefill(self, choice: ChoiceLike) -> str:
        """The prefill as text, for a server that offers nothing else."""
        return self._parts.vocabulary.decode(self._bind(choice).prefill).decode(errors="ignore")

    def processor(self, choice: OneOrMoreChoices) -> LogitsProcessor:
        """A logits processor for `generate`. A list gives one choice per prompt."""
        from masking.backends.transformers.processor import MaskProcessor

        make = partial(MaskProcessor, faithful=self._parts.faithful)
        if isinstance(choices := as_list(choice), list):
            return make([self._bind(one) for one in choices], per_prompt=True)
        return make([self._bind(choices)])

    def parse(self, ids: Any, choice: ChoiceLike | None = None) -> Turn:
        """The last assistant turn of an output. Without a choice, every tool is allowed.

        Args:
            ids: a whole sequence, its decoded text, the turn's text alone, or a pipeline's output.
        """
        constraint = self._parts.bind(Choice.auto() if choice is None else choice)
        return parse_output(self._parts, constraint, ids, self._pad)

    def generate(
        self,
        model: Model,
        messages: Messages | Sequence[Messages],
        choice: OneOrMoreChoices,
        *,
        template_kwargs: Mapping[str, Any] | None = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> Any:
        """A `Turn`, or a flat list of them for a batch or for `num_return_sequences`.

        It takes `prompt`'s keywords and `max_masked_mass`. The rest mean what they mean to
        transformers. Tokens that the mask forces need no forward pass of their own.

        Args:
            batch_size: the most sequences that run at once. Fewer do if memory is short, so the
                default is safe for any number of prompts.
        """
        if batch_size is not None:
            check_count("batch_size", batch_size, 1)
        backend, asked = as_backend(model, cache_bytes=0), _turns(messages, choice)
        made = each_request(backend, self._parts, asked, options, template_kwargs=template_kwargs)
        turns = backend.engine(max_running=batch_size).turns(made)
        return turns if _is_batch(messages) or len(turns) > 1 else turns[0]

    def stream(
        self,
        model: Model,
        messages: Messages,
        choice: ChoiceLike,
        *,
        template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Iterator[Event]:
        """`generate` for one conversation, as events. The last one is the `Turn`."""
        backend, asked = as_backend(model, cache_bytes=0), [(_one_history(messages), choice)]
        requests = build_requests(
            backend,
            self._parts,
            asked,
            options,
            template_kwargs=template_kwargs,
            streamed=True,
            single=True,
        )
        events = backend.engine().run(requests)
        return (event for _, event in events if not isinstance(event, Progress))

    def allowed(self, ids: AnyIds, choice: ChoiceLike) -> torch.Tensor:
        """The mask that each token of the last turn met, as booleans: (tokens, vocabulary)."""
        from masking.backends.transformers.tensors import allowed

        return allowed(one_sequence(ids), self._bind(choice))

    def logprobs(
        self,
        logits: torch.Tensor,
        ids: AnyIds | Sequence[Sequence[int]],
        choice: OneOrMoreChoices,
        *,
        attention_mask: AnyIds | Sequence[Sequence[int]] | None = None,
    ) -> torch.Tensor:
        """The log-probability of each token of the last turn under the mask, with gradients.

        A batch gives (rows, tokens). Each row starts with its turn, and is 0 after the turn's end.

        Args:
            logits: the model's output for `ids`, unshifted. Those of the turn and of the one
                position before it will do.
            ids: a whole sequence, or a batch that is padded on either side.
            attention_mask: tells padding from the end of a turn, where they are the same token.
        """
        from masking.backends.transformers.logprobs import logprobs

        def bind(rows: int) -> list[Constraint]:
            return [self._bind(one) for one in _choices(choice, rows, "sequence")]

        return logprobs(logits, ids, attention_mask, bind, self._pad)

    def trace(self, model: Model, ids: AnyIds, choice: ChoiceLike) -> Trace:
        """For each token of the last turn, what the model wanted against what was allowed."""
        from masking.engine.trace import trace

        runner = runner_of(backend := as_backend(model, cache_bytes=0))
        backend.accept(self._parts)
        sequence = one_sequence(ids).tolist()
        return trace(runner, sequence, self._bind(choice), self._pad, backend.window)

    def rank(
        self,
        model: Model,
        messages: Messages,
        choice: ChoiceLike,
        *,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[tuple[str, float]]:
        """The allowed tools, best first, with the model's probability of each whole name."""
        from masking.engine.rank import rank

        runner = runner_of(backend := as_backend(model, cache_bytes=0))
        asked = [(_one_history(messages), choice)]
        request, *_ = build_requests(
            backend, self._parts, asked, {}, max_tokens=1, template_kwargs=template_kwargs
        )
        return rank(runner, request.prompt, request.constraint)

    def ungrounded(self, call: ToolCall | Mapping[str, Any], messages: Messages) -> list[str]:
        """The call's arguments whose values the conversation never gave. No model runs.

        It compares text, so it also lists a value that was rightly inferred. Use it to ask.
        """
        catalog = self._parts.catalog
        match vars(call) if isinstance(call, ToolCall) else call:
            case {"name": str(name), "arguments": dict(arguments)} if name in catalog.index:
                schema = catalog.tools[catalog.index[name]].parameters
                return ungrounded(arguments, schema, _one_history(messages))
        raise MaskingError(
            f"{call!r:.60} is no call to one of the mask's tools. Pass a ToolCall, or a dict of "
            "its name and arguments."
        )

    def search(self, text: str, k: int = 8) -> list[str]:
        """The names of up to `k` tools that share a word with `text`, best first. No model runs."""
        return self._index.search(text, k)

    def load(self, names: str | Iterable[str]) -> str:
        """The definitions of these tools. A result or a message that holds them loads them."""
        catalog, patterns = self._parts.catalog, [names] if isinstance(names, str) else [*names]
        chosen = self._parts.bind(Choice.auto(patterns)).names if patterns else []
        return loading_text(catalog.tools[catalog.index[name]] for name in chosen)

    def available(self, messages: Messages, choice: ChoiceLike) -> Choice:
        """The choice, less the deferred tools that these messages haven't loaded.

        Only the methods that see no messages, such as `processor`, need to be given this.
        """
        return self._parts.bind_after(_one_history(messages), choice).choice

    def check(self) -> list[Gap]:
        """Validate every schema, and list what the mask can't enforce."""
        return self._parts.compiled.gaps()

    def structural_tag(self, choice: ChoiceLike) -> dict[str, Any]:
        """The constraint on the whole turn as an xgrammar structural tag, for vLLM and SGLang."""
        constraint = self._bind(choice)
        return constraint.compiled.tags.of(constraint.choice, constraint.names)

    def tool_choice(self, choice: ChoiceLike) -> str | dict[str, Any]:
        """The choice as OpenAI's `tool_choice`, with its globs resolved."""
        return tool_choice(self._bind(choice))

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._options), (
            self._parts.tokenizer,
            self._parts.catalog.tools,
        )

    def __repr__(self) -> str:
        return f"<ToolMask of {len(self._parts.catalog.tools)} tools>"

    def _bind(self, given: ChoiceLike) -> Constraint:
        """With no messages to go by, a deferred tool is allowed only if the choice names it."""
        choice = as_choice(given)
        return self._parts.bind(available(self._parts.catalog, choice, choice.patterns))

    @property
    def _pad(self) -> int:
        pad: int | None = self._parts.tokenizer.pad_token_id
        return self._parts.compiled.end if pad is None else pad

    @cached_property
    def _index(self) -> Index:
        from masking.tools.search import Index  # bm25s is slow to import.

        return Index(self._parts.catalog.tools)


def parts_of(mask: ToolMask) -> MaskParts:
    """The insides of a mask, for the layers that are built on it."""
    if not isinstance(mask, ToolMask):
        raise MaskingError(
            f"mask must be a ToolMask, not a {type(mask).__name__}. The model comes first."
        )
    return mask._parts


def like(mask: ToolMask, tools: Any, **changes: Any) -> ToolMask:
    """A mask of these tools, with the tokenizer and the options of another."""
    return ToolMask(parts_of(mask).tokenizer, tools, **mask._options | changes)


def _turns(messages: Any, choice: OneOrMoreChoices) -> list[tuple[list[Message], ChoiceLike]]:
    """Each conversation of a batch, or the only one, with its choice."""
    given = as_list(messages) if _is_batch(messages) else [messages]
    histories = [read_messages(one) for one in given]
    return list(zip(histories, _choices(choice, len(given), "conversation"), strict=True))


def _choices(choice: Any, count: int, noun: str) -> list[ChoiceLike]:
    choices = listed if isinstance(listed := as_list(choice), list) else [choice] * count
    if len(choices) != count:
        raise MaskingError(
            f"There are {len(choices)} choice(s) for {count} {noun}(s). "
            "Pass one choice for all, or a list with one for each."
        )
    return choices


def _one_history(messages: Any) -> list[Message]:
    if _is_batch(messages):
        raise MaskingError("This takes one conversation. For a batch, use mask.generate.")
    return read_messages(messages)


def _is_batch(messages: Any) -> bool:
    listed = as_list(messages)
    return isinstance(listed, list) and any(isinstance(as_list(one), list) for one in listed[:1])
