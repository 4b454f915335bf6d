"""The arms: the ways to hold a model to a case's choice, each as a request for the engine."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple, TypeAlias

from masking.choice import Choice
from masking.constraint import Constraint
from masking.constraint.unconstrained import Unmasked
from masking.engine.builder import History, build_requests
from masking.engine.core import Backend, CacheKey, MaskParts, Pin, Request
from masking.engine.outputs import id_array, parse_output
from masking.errors import MaskingError, did_you_mean
from masking.evaluation.case import Case
from masking.prompt.messages import Message
from masking.prompt.transcript import Transcript, exchanges
from masking.tools.catalog import Catalog
from masking.turn import Turn


class Arm(NamedTuple):
    focus: bool
    """Whether the prompt lists only the allowed tools."""
    masked: bool
    faithful: bool = False


ARMS = {
    "unmasked": Arm(focus=False, masked=False),
    "removed": Arm(focus=True, masked=False),
    "classic": Arm(focus=False, masked=True),
    "classic-focus": Arm(focus=True, masked=True),
    "mask": Arm(focus=False, masked=True, faithful=True),
    "focus": Arm(focus=True, masked=True, faithful=True),
}
DEFAULT_ARMS = ("unmasked", "removed", "mask", "focus")
OwnArm: TypeAlias = Callable[[Case], "str | list[int] | Turn"]
"""Another system. It gives a turn as text, as ids, or as a `Turn` that has been checked."""


def read_arms(given: Any) -> dict[str, Arm | OwnArm]:
    """Our arms by name, or a mapping from labels to those names and to functions."""
    if isinstance(given, str):
        given = [name.strip() for name in given.split(",")]
    if not isinstance(given, Iterable) or not (
        given := given if isinstance(given, Mapping) else [*given]
    ):
        raise MaskingError(f"arms must name one or more of {', '.join(ARMS)}.")
    arms: dict[str, Arm | OwnArm] = {}
    for label in given:
        arm = given[label] if isinstance(given, Mapping) else label
        if not isinstance(label, str) or not (callable(arm) or str(arm) in ARMS):
            raise MaskingError(
                f"{arm!r:.60} is no arm. Use {', '.join(ARMS)}, or a dict from labels to those "
                f"and to functions. {did_you_mean(str(arm), ARMS)}"
            )
        arms[label] = arm if callable(arm) else ARMS[arm]
    return arms


def own_ids(mask: MaskParts, constraint: Constraint, written: Any) -> tuple[list[int], int | None]:
    """The whole turn in another system's text or ids, and how many tokens it wrote, if known.

    As for `mask.parse`, it may have its prompt or its end token, and lack the start of a thought.
    """
    compiled, count, has_ended = constraint.compiled, None, True
    if not isinstance(written, str):
        if (given := id_array(written)) is None or given.shape[:-1] not in ((), (1,)):
            raise MaskingError(f"An arm gave {written!r:.60}. Return text, its ids or a Turn.")
        given, spill = given.reshape(-1), b""
        if compiled.header.is_in_prompt(given):
            span = compiled.header.locate(given)
            given, spill = given[span.turn :], span.spill
        spoken = [*takewhile(lambda token: token not in compiled.ends, given.tolist())]
        has_ended = len(spoken) < len(given)
        count = len(spoken) + has_ended
        written = (spill + compiled.vocabulary.decode(spoken)).decode(errors="replace")
    ids = parse_output(mask, Unmasked(constraint), written, compiled.end).ids
    ids = [token for token in ids if token not in compiled.ends]
    return [*ids, compiled.end] if has_ended else ids, count


class Requests:
    """Builds the requests of one run.

    Args:
        mask_of: gives the mask of a catalog.
        window: the most tokens in a context, if fewer than the model's.
    """

    def __init__(
        self,
        backend: Backend,
        mask_of: Callable[[Catalog], MaskParts],
        template_kwargs: Mapping[str, Any] | None,
        window: int | None,
    ) -> None:
        self._backend, self._mask_of = backend, mask_of
        self._variables, self._window = template_kwargs, window
        self._past: tuple[object, Pin] = None, Pin()

    def of(self, case: Case, arm: Arm, options: Mapping[str, Any]) -> Request:
        """Raises `WindowFull`. The limit counts a prefill, so that it is the same in all arms."""
        focus = arm.focus or case.catalog.is_empty  # Or the prompt would list a stand-in.
        mask = replace(self._mask_of(case.catalog), focus=focus, faithful=arm.faithful)
        history: History = case.messages
        splice, key = arm.focus and arm.masked and bool(case.past_tools), None
        if splice := splice and mask.chat.has_head and self._backend.can_splice():
            constraint = mask.bind_after(case.messages, case.choice, self._variables)
            variables = mask.chat.think_variables if constraint.choice.think else {}
            variables = {**variables, **(self._variables or {})}
            history = _transcript(mask, case.messages, constraint.names, variables)
            key = CacheKey(pin=self._relived(case, variables, options.get("cache_salt")))
        (request,) = build_requests(
            self._backend,
            mask,
            [(history, case.choice)],
            options,
            template_kwargs=self._variables,
            window=self._window,
            max_tokens=options.get("max_new_tokens"),
            splice=splice,
            key=key,
            single=True,
        )
        if arm.masked:
            return request
        free = Unmasked(request.constraint)
        return replace(request, constraint=free, prefill=request.prefill[: len(free.prefill)])

    def _relived(self, case: Case, variables: Mapping[str, Any], salt: str | None) -> Pin:
        """The cache of a conversation under focus, which has read each past turn under its tools.

        Cases in a row that have the same past go on from one cache.
        """
        ends = [at for at, m in enumerate(case.messages, 1) if m["role"] == "assistant"]
        past, lists = (case.messages[: ends[-1]], case.past_tools, variables), case.past_tools
        if past != self._past[0]:
            pin, backend = Pin(), self._backend
            for end, catalog, then in zip(ends, lists, [*lists[1:], None], strict=True):
                if catalog is then:
                    continue
                mask, names = self._mask_of(catalog), () if catalog.is_empty else catalog.names
                so_far = _transcript(mask, case.messages[:end], names, variables)
                turns, options = [(so_far, Choice.none())], {"cache_salt": salt}
                (read,) = build_requests(
                    backend, mask, turns, options, max_tokens=1, splice=True, key=CacheKey(pin=pin)
                )
                list(
                    backend.engine().run([replace(read, prompt=so_far.ids(), prefill=(), limit=1)])
                )
            self._past = past, pin
        return Pin(self._past[1].entry)


def _transcript(
    mask: MaskParts, messages: list[Message], names: Iterable[str], variables: Mapping[str, Any]
) -> Transcript:
    system, others = mask.chat.split_system(messages)
    opening = Transcript.begin(mask.chat, system, variables, frozenset(names))
    return opening.append_history(exchanges(others, {}))
