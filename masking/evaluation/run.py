"""Runs every arm on every case through one engine, and keeps each case as it ends."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from zlib import crc32

from tqdm.auto import tqdm

from masking.backends.models import Model, as_backend, load_backend, load_tokenizer
from masking.constraint import Constraint
from masking.engine.builder import WindowFull, lay_out
from masking.engine.core import Backend, MaskParts, Request
from masking.engine.options import Options
from masking.errors import MaskingError, check_count
from masking.evaluation.arms import ARMS, DEFAULT_ARMS, Arm, OwnArm, Requests, own_ids, read_arms
from masking.evaluation.case import Case, Json
from masking.evaluation.reader import load_cases
from masking.evaluation.report import Report
from masking.evaluation.saved import Saved
from masking.evaluation.scoring import read_unmasked, score
from masking.mask import ToolMask, like, parts_of
from masking.tools.catalog import NO_TOOLS, Catalog
from masking.turn import Turn

_BATCH_SIZE = 32  # With more, a CPU would take long to end a case, and so to save one.
_UNWRITTEN = Turn("", "", [], [], [], "length")


def evaluate(
    model: Model | str | os.PathLike[str] | None,
    cases: Any,
    *,
    arms: Iterable[str] | Mapping[str, str | OwnArm] = DEFAULT_ARMS,
    tokenizer: Any = None,
    mask: ToolMask | None = None,
    tools: Any = None,
    keep: Iterable[str] = (),
    sample: int | None = None,
    out: str | os.PathLike[str] | None = None,
    batch_size: int | None = None,
    window: int | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
    progress: bool = True,
    **options: Any,
) -> Report:
    """Have a model answer each case in each arm, and report what became of its turns.

    Args:
        model: a transformers model, a `Local`, a `LlamaCpp`, a `Server`, or a name or path to load
            as `masking eval` does. None if all arms are functions.
        cases: a file of JSON Lines, a list, a dataset, a frame, "bfcl", "bfcl:SET" or "when2call".
        arms: any of "unmasked", "removed", "mask", "focus", "classic" and "classic-focus". In a
            dict, an arm can also be a function from a case to a turn's text.
        tokenizer: a tokenizer or its name. By default the one that goes by the model's name.
        mask: gives the tokenizer, the template and the mask's options, and the default `tools`.
        tools: the catalog of the cases that have none of their own.
        keep: other fields of a case, which go into its rows.
        sample: run this many cases of each group, drawn by the option `seed`.
        out: a file in which each case is saved as it ends, and from which a run resumes.
        batch_size: the most turns that are written at once.
        window: the most tokens in a context, if fewer than the model's.
        progress: whether to show a bar, in a terminal or a notebook.
        options: those of `mask.generate`. Decoding is greedy unless they ask to sample.
    """
    if mask is not None and tokenizer is not None:
        raise MaskingError("A mask has its own tokenizer. Pass either mask or tokenizer.")
    catalog = None if mask is None else parts_of(mask).catalog
    read = load_cases(
        cases,
        tools=catalog.tools if catalog and tools is None else tools,
        keep=keep,
        sample=sample,
        seed=options.get("seed") or 0,
        extra_keys=bool(catalog and catalog.extra_keys),
    )
    name, backend = None, None
    if isinstance(model, str | os.PathLike):
        name = os.fspath(model)
    elif model is not None:
        backend = as_backend(model)
    if mask is None:
        mask = ToolMask(_tokenizer(name if tokenizer is None else tokenizer, backend), NO_TOOLS)
    run = Run(read, mask, arms, options, out=out, template_kwargs=template_kwargs, window=window)
    if name is not None:  # Only now that the cases and the saved run have been checked.
        backend = load_backend(name, window)
    return run.finish(backend, batch_size=batch_size, progress=progress)


def _tokenizer(given: Any, backend: Backend | None) -> Any:
    if given is not None:
        return load_tokenizer(given) if isinstance(given, str | os.PathLike) else given
    if not (backend and backend.name):
        raise MaskingError("There is no model's name to find a tokenizer by. Pass tokenizer=.")
    try:
        return load_tokenizer(backend.name)
    except MaskingError as error:
        raise MaskingError(f"{error} Or pass tokenizer=.") from None


@dataclass
class _Open:
    """A case whose turns are being written. Arms that ask for the same turn share a request."""

    case: Case
    requests: dict[str, Request] = field(default_factory=dict)
    turns: dict[Request, Turn] = field(default_factory=dict)
    rows: dict[str, Json] = field(default_factory=dict)


class Run:
    """An evaluation. Making one checks all that can be checked without the model.

    Args:
        mask: any mask with the tokenizer and the options that the cases' masks are to have.
    """

    def __init__(
        self,
        cases: Sequence[Case],
        mask: ToolMask,
        arms: Any,
        options: Mapping[str, Any],
        *,
        out: str | os.PathLike[str] | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        window: int | None = None,
    ) -> None:
        if window is not None:
            check_count("window", window, 1)
        self._numbers = {case: number for number, case in enumerate(cases)}
        self._arms, self._variables, self._window = read_arms(arms), template_kwargs, window
        self._options = _with_defaults(options)
        self._mask = lru_cache(_BATCH_SIZE)(lambda catalog: parts_of(like(mask, catalog.tools)))
        self._is_saved, self.saved = out is not None, Saved(out, cases)
        parts, engine = parts_of(mask), parts_of(mask).compiled.engine
        template = parts.chat.given or parts.tokenizer.chat_template
        self.saved.check(
            {
                "arms": [_described(*each) for each in self._arms.items()],
                "options": {k: v for k, v in self._options.items() if k != "cache_salt"},
                "template_kwargs": template_kwargs or {},
                "window": window,
                "tokenizer and template": _digest([parts.chat.fingerprint, template]),
                "engine": None if engine.names_only else engine.name,
                "key_order": engine.key_order,
                "extra_keys": engine.extra_keys,
                "eos_token_id": sorted(parts.compiled.ends),
            }
        )
        # Cases with the same tools follow each other, so that those are computed once.
        catalogs: dict[Catalog, dict[tuple[str, ...], list[Case]]] = {}
        for case in (case for case in cases if case.id not in self.saved.cases):
            catalogs.setdefault(case.catalog, {}).setdefault(tuple(case.allowed), []).append(case)
        self._left = [
            case for each in catalogs.values() for alike in each.values() for case in alike
        ]
        for case in self._left:
            with _naming(case):
                lay_out(self._mask(case.catalog), case.messages, case.choice, template_kwargs)

    def finish(
        self, backend: Backend | None, *, batch_size: int | None = None, progress: bool = True
    ) -> Report:
        """Run the cases that aren't saved yet."""
        if batch_size is not None:
            check_count("batch_size", batch_size, 1)
        if backend is None and not all(map(callable, self._arms.values())):
            raise MaskingError("Only arms that are functions can do without a model. Pass one.")
        self.saved.check({"model": backend.name if backend else None})
        if backend and self._is_saved:
            self.saved.check({"weights": _digest(backend.identity())})
        total, hidden = len(self._numbers), None if progress else True
        done = total - len(self._left)
        with tqdm(total=total, initial=done, unit="case", smoothing=0, disable=hidden) as bar:
            for ended in self._ended(backend, batch_size):
                self.saved.add(ended.case, self._numbers[ended.case], self._rows(ended))
                bar.update()
        lines = self.saved.cases
        return Report(
            [row for c in self._numbers for row in lines[c.id]["rows"]], self.saved.settings
        )

    def _ended(self, backend: Backend | None, batch_size: int | None) -> Iterator[_Open]:
        """Each case, once all its turns are written. One more request than can run waits in line.

        So the engine keeps the tools' cache for it, even where the prefix cache has no room.
        """
        if backend is None:
            yield from (self._start(case, None) for case in self._left)
            return
        engine = backend.engine(max_running=batch_size or _BATCH_SIZE)
        builder = Requests(backend, self._mask, self._variables, self._window)
        waiting, running = self._left[::-1], dict[Request, _Open]()
        try:
            while waiting or running:
                if waiting and len(running) <= engine.max_running:
                    started = self._start(waiting.pop(), builder)
                    for request in dict.fromkeys(started.requests.values()):
                        running[request] = started
                        engine.add(request)
                    yield from () if started.requests else [started]
                    continue
                for request, event in engine.step():
                    if isinstance(event, Exception):
                        with _naming(running[request].case):
                            raise event
                    if isinstance(event, Turn):
                        (one := running.pop(request)).turns[request] = event
                        yield from [one] if one.turns.keys() >= {*one.requests.values()} else ()
        finally:
            for request in running:
                engine.abort(request)

    def _start(self, case: Case, builder: Requests | None) -> _Open:
        started, mask, options = _Open(case), self._mask(case.catalog), self._options
        if "seed" in options:  # Its own, so that a case gets the same turn in any run.
            options = options | {"seed": options["seed"] + crc32(case.id.encode(errors="replace"))}
        same: dict[object, Request] = {}
        for label, arm in self._arms.items():
            with _naming(case):
                if callable(arm):
                    started.rows[label] = self._own_row(case, mask, arm(case))
                    continue
                assert builder and isinstance(arm, Arm)
                try:
                    request = builder.of(case, arm, options)
                except WindowFull as full:
                    row = score(case, _UNWRITTEN, None, clipped=True)
                    started.rows[label] = row | {"prompt_tokens": full.length, "computed_tokens": 0}
                    continue
            asked = arm.masked, arm.faithful, request.key.head, *request.prompt
            started.requests[label] = same.setdefault(asked, request)
        return started

    def _own_row(self, case: Case, mask: MaskParts, written: Any) -> Json:
        constraint = mask.bind_after(case.messages, case.choice, self._variables)
        if isinstance(written, Turn):
            return _row(case, constraint, written, masked=True)
        ids, count = own_ids(mask, constraint, written)
        row = _row(case, constraint, Turn("", "", [], [], ids, "stop"), masked=False)
        return row | {"completion_tokens": count}

    def _rows(self, ended: _Open) -> list[Json]:
        case, rows = ended.case, ended.rows
        for label, request in ended.requests.items():
            turn, constraint = ended.turns[request], request.constraint
            row = _row(case, constraint, turn, constraint.is_enforced, request.clipped)
            # Arms share a prompt's computation. Each is charged for it, as if it had run alone.
            cached = min(
                each.usage.cached_tokens
                for other, each in ended.turns.items()
                if each.usage
                and (other.prompt, other.key.head) == (request.prompt, request.key.head)
            )
            rows[label] = row | {"computed_tokens": len(request.prompt) - cached + len(turn.ids)}
        unknown = ("output", "masked_mass", "prompt_tokens", "completion_tokens", "computed_tokens")
        made = [
            {"case": case.id, "group": case.group, "arm": label}
            | rows[label]
            | {key: rows[label].get(key) for key in unknown}
            for label in self._arms
        ]
        more = {f"case_{key}" if key in made[0] else key: v for key, v in case.metadata.items()}
        return [row | more for row in made]


def _row(
    case: Case, constraint: Constraint, turn: Turn, masked: bool, clipped: bool = False
) -> Json:
    compiled, usage = constraint.compiled, turn.usage
    spoken = compiled.vocabulary.decode([token for token in turn.ids if token not in compiled.ends])
    row = {"output": spoken.decode(errors="replace"), "completion_tokens": len(turn.ids)}
    if usage:
        computed = usage.prompt_tokens - usage.cached_tokens + usage.completion_tokens
        row |= {"prompt_tokens": usage.prompt_tokens, "computed_tokens": computed}
    if masked:
        return score(case, turn, None, clipped=clipped) | row | {"masked_mass": turn.masked_mass}
    # A stop string, or an end that only the model's config knows, has ended it too.
    ids = [*turn.ids, compiled.end] if usage and turn.finish != "length" else turn.ids
    return score(case, *read_unmasked(constraint, ids), clipped=clipped) | row


def _with_defaults(given: Mapping[str, Any]) -> Json:
    """Greedy, whatever the model's config says. Sampling has a seed, so that a run can resume."""
    options = {key: value for key, value in given.items() if value is not None}
    seed = options.pop("seed", 0)
    if not options.keys() & {"do_sample", "temperature", "generation_config"}:
        options["do_sample"] = False
    read = Options.read(options, {"seed": seed})
    if read.num_return_sequences > 1:
        raise MaskingError(
            "A case has one turn in each arm. For more, run again with another seed."
        )
    options |= {"max_new_tokens": read.max_new_tokens} if read.max_new_tokens else {}
    return options | {"do_sample": read.do_sample} | ({"seed": read.seed} if read.do_sample else {})


def _described(label: str, arm: Arm | OwnArm) -> str:
    """An arm's label, and its name too if it has another."""
    name = next((name for name, each in ARMS.items() if each is arm), "a function")
    return label if name == label else f"{label}: {name}"


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


@contextmanager
def _naming(case: Case) -> Iterator[None]:
    try:
        yield
    except MaskingError as error:
        raise MaskingError(f"{case.where}: {error}") from None
