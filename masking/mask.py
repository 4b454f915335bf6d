"""`ToolMask`, which wires a tokenizer and a catalog to everything else."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from transformers import AutoTokenizer, BatchEncoding, LogitsProcessor

from masking.backends.remote.hosted import tool_choice
from masking.backends.remote.server import Server
from masking.backends.session import Session
from masking.choice import Choice, ChoiceLike, as_choice
from masking.constraint.automaton import Automaton, Constraint
from masking.constraint.engines import make_engine
from masking.constraint.glue import Glue
from masking.constraint.tags import Tags
from masking.decoding import tensors
from masking.decoding.processor import MaskProcessor
from masking.errors import MaskingError
from masking.prompt.chat import Chat
from masking.tokenizer.ends import end_ids
from masking.tokenizer.vocabulary import Vocabulary
from masking.tools.catalog import Catalog, Gap
from masking.tools.definitions import as_tools
from masking.turn import Event, Turn

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from masking.decoding.trace import Trace

Messages: TypeAlias = Sequence[Mapping[str, Any]]
Choices: TypeAlias = ChoiceLike | Sequence[ChoiceLike]
AnyIds: TypeAlias = Sequence[int] | torch.Tensor


class ToolMask:
    """A catalog of tools, ready to be masked for one tokenizer.

    Make one per catalog, and pass a `Choice` at each step. It can be shared between threads and
    pickled.

    Args:
        tokenizer: the model's tokenizer. It is never changed.
        tools: OpenAI, Anthropic or MCP definitions, typed functions or pydantic models, in any mix.
        template: Jinja source, a path, or "hermes", in place of the tokenizer's chat template.
        key_order: "any", or "schema" to fix the order of an object's keys.
        extra_keys: allow keys that an object doesn't list, as JSON Schema does by default.
        strict: validate all schemas now, and refuse any keyword that the mask can't enforce.
        engine: "llguidance", "outlines", or None to mask the names only.
        eos_token_id: ids that end a turn, beside the template's and the tokenizer's own.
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
    ) -> None:
        self._tokenizer = tokenizer
        self._catalog = Catalog(as_tools(tools), extra_keys=extra_keys)
        self._chat = Chat(tokenizer, self._catalog.tools, template)
        layout = self._chat.layout
        ends = end_ids(tokenizer, layout.end, eos_token_id)
        vocabulary = self._vocabulary = Vocabulary.of(tokenizer, self._chat.format.tags, ends)
        glue = Glue.of(layout, vocabulary)
        self._engine = make_engine(
            engine, vocabulary, glue.frame, key_order=key_order, extra_keys=extra_keys
        )
        self._automaton = Automaton(self._catalog, vocabulary, layout, glue, self._engine, ends)
        self._options: dict[str, Any] = {
            "template": self._chat.given,
            "key_order": key_order,
            "extra_keys": extra_keys,
            "engine": engine,
            "eos_token_id": ends,
        }
        if strict and (gaps := self.check()):
            more = f" (and {len(gaps) - 1} more)" if gaps[1:] else ""
            raise MaskingError(
                f"The mask can't enforce all of {gaps[0]}{more} With strict=False, such keywords "
                "are validated after generation instead."
            )

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], tools: Any, **options: Any) -> ToolMask:
        """A mask for the tokenizer of a model on the Hugging Face Hub or in a folder."""
        try:
            tokenizer = AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".: ")
            raise MaskingError(
                f"Can't load a tokenizer from {str(name)!r}: {cause}. Give a model's name on the "
                "Hugging Face Hub, or a folder that holds its tokenizer.json."
            ) from error
        return cls(tokenizer, tools, **options)

    def prompt(
        self,
        messages: Messages | Sequence[Messages],
        choice: Choices,
        *,
        prefill: bool = True,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> BatchEncoding:
        """The chat template's rendering, then the prefill. A batch is padded on the left."""
        prompts, constraints = self._encode(messages, choice, template_kwargs)
        if prefill:
            prompts = [[*ids, *c.prefill] for ids, c in zip(prompts, constraints, strict=True)]
        return tensors.left_padded(prompts, self._pad)

    def prefill(self, choice: ChoiceLike) -> str:
        """The prefill as text, for a server that offers nothing else."""
        return self._vocabulary.decode(self._bind(choice).prefill).decode(errors="ignore")

    def processor(self, choice: Choices) -> LogitsProcessor:
        """A logits processor for `generate`. A list gives one choice per prompt."""
        if isinstance(choice, list | tuple):
            return MaskProcessor([self._bind(one) for one in choice], per_prompt=True)
        return MaskProcessor([self._bind(choice)])

    def parse(self, ids: AnyIds, choice: ChoiceLike | None = None) -> Turn:
        """The last assistant turn of a whole sequence. Without a choice, every tool is allowed."""
        constraint = self._bind(Choice.auto() if choice is None else choice)
        return constraint.parse(tensors.one_sequence(ids), self._pad)

    def generate(
        self,
        model: PreTrainedModel | Server,
        messages: Messages | Sequence[Messages],
        choice: Choices,
        *,
        template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """A `Turn`, or a flat list of them for a batch or for `num_return_sequences`.

        It takes `prompt`'s keywords and `max_masked_mass`. The rest mean what they mean to
        transformers. Tokens that the mask forces need no forward pass of their own.
        """
        from masking.decoding.generate import generate

        prompts, constraints = self._encode(messages, choice, template_kwargs)
        if isinstance(model, Server):
            session = model._session(self._chat, self._tags, None)
            turns = session.generate(prompts, constraints, **options)
        else:
            turns = generate(model, self._tokenizer, prompts, constraints, **options)
        return turns if _is_batch(messages) or len(turns) > 1 else turns[0]

    def stream(
        self,
        model: PreTrainedModel | Server,
        messages: Messages,
        choice: ChoiceLike,
        *,
        template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Iterator[Event]:
        """`generate` for one conversation, as events. The last one is the `Turn`."""
        from masking.decoding.generate import stream

        prompt = self._encode_one(messages, template_kwargs)
        if isinstance(model, Server):
            return self._session(model, None).stream(
                prompt, self._bind(choice), live=True, **options
            )
        return stream(model, self._tokenizer, prompt, self._bind(choice), **options)

    def allowed(self, ids: AnyIds, choice: ChoiceLike) -> torch.Tensor:
        """The mask that each token of the last turn met, as booleans: (tokens, vocabulary)."""
        return tensors.allowed(tensors.one_sequence(ids), self._bind(choice))

    def trace(self, model: PreTrainedModel, ids: AnyIds, choice: ChoiceLike) -> Trace:
        """For each token of the last turn, what the model wanted against what was allowed."""
        from masking.decoding.trace import trace

        return trace(model, tensors.one_sequence(ids).tolist(), self._bind(choice), self._pad)

    def rank(
        self,
        model: PreTrainedModel,
        messages: Messages,
        choice: ChoiceLike,
        *,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[tuple[str, float]]:
        """The allowed tools, best first, with the model's probability of each whole name."""
        from masking.decoding.rank import rank

        return rank(model, self._encode_one(messages, template_kwargs), self._bind(choice))

    def check(self) -> list[Gap]:
        """Validate every schema, and list what the mask can't enforce."""
        return [gap for tool in self._catalog.tools for gap in self._engine.gaps(tool)]

    def structural_tag(self, choice: ChoiceLike) -> dict[str, Any]:
        """The constraint on the whole turn as an xgrammar structural tag, for vLLM and SGLang."""
        return self._bind(choice).structural_tag()

    def tool_choice(self, choice: ChoiceLike) -> str | dict[str, Any]:
        """The choice as OpenAI's `tool_choice`, with its globs resolved."""
        return tool_choice(self._bind(choice))

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._options), (self._tokenizer, self._catalog.tools)

    def __repr__(self) -> str:
        return f"<ToolMask of {len(self._catalog.tools)} tools>"

    @property
    def _pad(self) -> int:
        pad: int | None = self._tokenizer.pad_token_id
        return self._automaton.end if pad is None else pad

    @cached_property
    def _tags(self) -> Tags:
        return Tags(self._automaton, names_only=self._options["engine"] is None)

    def _bind(self, choice: Any) -> Constraint:
        return self._automaton.bind(as_choice(choice))

    def _session(self, model: PreTrainedModel | Server, key: str | None) -> Session:
        from masking.decoding.session import LocalSession

        if isinstance(model, Server):
            return model._session(self._chat, self._tags, key)
        return LocalSession(model, self._tokenizer)

    def _encode(
        self, messages: Any, choice: Choices, template_kwargs: Mapping[str, Any] | None
    ) -> tuple[list[list[int]], list[Constraint]]:
        conversations = messages if _is_batch(messages) else [messages]
        choices = choice if isinstance(choice, list | tuple) else [choice] * len(conversations)
        if len(choices) != len(conversations):
            raise MaskingError(
                f"There are {len(choices)} choice(s) for {len(conversations)} conversation(s). "
                "Pass one choice for all, or a list with one for each."
            )
        constraints = [self._bind(one) for one in choices]
        return [self._chat.encode(one, template_kwargs) for one in conversations], constraints

    def _encode_one(self, messages: Any, template_kwargs: Mapping[str, Any] | None) -> list[int]:
        if _is_batch(messages):
            raise MaskingError("This takes one conversation. For a batch, use mask.generate.")
        return self._chat.encode(messages, template_kwargs)


def _is_batch(messages: Any) -> bool:
    return isinstance(messages, list | tuple) and any(
        isinstance(first, list | tuple) for first in messages[:1]
    )
