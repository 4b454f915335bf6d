"""Writing a conversation to a file, and reading it back."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from hashlib import sha256
from itertools import chain, repeat
from pathlib import Path
from secrets import token_hex
from typing import Any

from pydantic import TypeAdapter, ValidationError

from masking.agent import records
from masking.agent.approval import as_json, objection
from masking.agent.claims import Claims
from masking.agent.context import SYSTEM, Context, Mark
from masking.agent.folder import write_atomically
from masking.agent.policy import Chooser, Policy
from masking.agent.stats import Tokens
from masking.agent.workspace import Workspace, as_workspace, with_plan
from masking.choice import Choice, ChoiceLike
from masking.engine.core import MaskParts
from masking.errors import MaskingError
from masking.mask import ToolMask
from masking.prompt.transcript import CallAndResult, Part
from masking.tokenizer.vocabulary import Vocabulary, once_per_vocabulary

FORMAT = "tool-masking conversation"
VERSIONS = (1, 2, 3)
_KEYWORDS = ("deny", "max_calls", "narrow")


def write(
    path: str | os.PathLike[str],
    context: Context,
    key: str,
    max_masked_mass: float | None,
    salted: bool,
) -> None:
    """Save a conversation, in the latest version of the format."""
    target = Path(os.path.realpath(os.path.expanduser(_named(path))))
    mask, observations, shared_in = context.mask, context.observations, context.claims.folder
    saved = records.Saved(
        tokenizer=_tokenizer_digest(mask.vocabulary),
        header=mask.chat.format.after_user.header,
        tools=_tool_digests(mask),
        key=key,
        window=context.window.asked,
        template_kwargs=dict(context.transcript.template_kwargs),
        variation=observations.variation.seed,
        variation_templates=observations.variation.sources,
        workspace=_save_workspace(observations.workspace, target.parent),
        policy=_save_policy(context.policy),
        marks={name: mark.parts for name, mark in context.marks.items()},
        compactions=list(context.compactions),
        parts=_save_parts(context),
        ids=context.transcript.ids(),
        max_masked_mass=max_masked_mass,
        focus=_save_focus(context),
        salted=salted,
        day=context.transcript.day,
        claims=_save_claims(context.claims, target) if context.transcript.pending else None,
    )
    body = {
        "format": FORMAT,
        "version": VERSIONS[-1],
        **json.loads(json.dumps(saved, default=_plain)),
    }
    try:
        write_atomically(target, json.dumps({**body, "sha256": _digest(body)}).encode() + b"\n")
    except OSError as error:
        context.claims.folder = shared_in
        raise MaskingError(
            f"Can't save to {os.fspath(path)}: {error.strerror}. Choose another path."
        ) from error


class SavedFile:
    """A saved conversation that has been read, and found to fit a mask's tokenizer.

    Attributes:
        needs_our_template: whether it was written in the built-in template. Early releases used
            that one for some models whose own template is used now.
    """

    def __init__(self, path: str | os.PathLike[str], mask: MaskParts) -> None:
        self._name = _named(path)
        self._saved = _parse(self._name)
        _check_tokenizer(self._saved, mask.vocabulary, self._name)
        self._changes = _tool_changes(self._saved.tools, _tool_digests(mask))
        if self._changes:
            warnings.warn(
                f"{self._name} was saved with other tools: {self._changes}. The conversation goes "
                "on with the mask's tools, which its prompt now lists. Its history is unchanged.",
                stacklevel=3,
            )
        self.needs_our_template = mask.chat.needs_ours(self._saved.ids[: self._saved.parts[0].end])

    def check_template(self, mask: MaskParts) -> None:
        if self._saved.header != mask.chat.format.after_user.header:
            raise MaskingError(
                f"{self._name} was saved with another chat template, whose turns open with "
                f"{self._saved.header!r}. Give the mask the same template."
            )

    def settings(
        self,
        mask: ToolMask,
        policy: Policy | Chooser | ChoiceLike | None,
        workspace: Workspace | str | os.PathLike[str] | None,
        cache_salt: str | None,
    ) -> dict[str, Any]:
        """The keywords for `Conversation`. A `policy` or `workspace` replaces the saved one."""
        saved = self._saved
        if policy is None:
            policy = _load_policy(saved.policy)
            try:
                policy.check(mask)
            except MaskingError as error:
                raise MaskingError(
                    f"{error} {self._name} was saved with that policy. Load it with another."
                ) from None
        return {
            "policy": policy,
            "cache_salt": token_hex() if saved.salted and cache_salt is None else cache_salt,
            "workspace": _load_workspace(saved.workspace, workspace, self._name),
            "variation": saved.variation,
            "variation_templates": saved.variation_templates,
            "window": saved.window,
            "key": saved.key,
            "template_kwargs": saved.template_kwargs,
            "max_masked_mass": saved.max_masked_mass,
        }

    def restore(self, context: Context) -> None:
        """Fill a new context that was made with `settings`."""
        saved = self._saved
        calls = [CallAndResult(slot.call, slot.result) for slot in saved.parts[-1].slots]
        focus, mask = saved.focus or records.Focus(None, {}, []), context.mask
        listed = None if focus.listed is None else frozenset(focus.listed)
        if mask.focus and listed is None:  # It was saved without focus, and lists every tool.
            listed = frozenset(mask.catalog.names)
        transcript = replace(
            context.transcript, template_kwargs=saved.template_kwargs, listed=listed, day=saved.day
        )
        transcript = transcript.with_parts(self._parts(context.policy), calls)
        # The model must see the definitions that the mask holds it to, so changed ones are encoded.
        chat = mask.chat if self._changes else None
        context.transcript = transcript.listing(mask.keeps(listed), chat)
        context.marks = {
            name: Mark(parts, frozenset(focus.marks.get(name, ())))
            for name, parts in saved.marks.items()
        }
        used = [part.usage for part in saved.parts if part.usage]
        ways = chain(focus.steps, repeat(None))
        context.steps = tuple(Tokens(**vars(usage), focus=next(ways)) for usage in used)
        context.compactions = tuple(saved.compactions)
        if context.transcript.pending:
            context.claims = _load_claims(saved, Path(self._name).expanduser().resolve())

    def _parts(self, policy: Policy) -> Iterator[Part]:
        saved, start = self._saved, 0
        # If the saved policy had a single state, any policy can take over, at its own start.
        stateless = len({*saved.policy.states, *saved.policy.final}) == 1
        for at in () if stateless else (len(saved.parts), *saved.marks.values()):
            if (state := saved.parts[at - 1].state) not in policy.names:
                raise MaskingError(
                    f"{self._name} was saved in the state {state!r}, which this policy lacks. "
                    "Add that state, or leave policy= out."
                )
        for part in saved.parts:
            ids, start = tuple(saved.ids[start : part.end]), part.end
            state = policy.start if stateless else part.state
            yield Part(part.role, part.entries, ids, state, part.given)


def _plain(value: object) -> object:
    return value.isoformat() if isinstance(value, date) else vars(value)


def _save_parts(context: Context) -> list[records.Part]:
    transcript, parts, end, turns = context.transcript, [], 0, 0
    for part in transcript.parts:
        end, turns = end + len(part.ids), turns + part.turns
        parts.append(
            records.Part(part.role, part.entries, part.state, [], None, part.given, end, turns)
        )
    # A fork's steps leave out its parent's turns, so steps and turns are paired from the end.
    written = [record for record in parts if record.role == "assistant" and not record.given]
    for record, step in zip(reversed(written), reversed(context.steps), strict=False):
        record.usage = records.Usage(step.computed, step.reused, step.written)
    for at, (call, result) in enumerate(transcript.open_calls):
        if call and not result:
            # A loop of the user's own may have put a key or a connection among the arguments.
            edited = context.as_edited(at)
            is_edit = as_json(edited.arguments) not in (None, as_json(call.arguments))
            if is_edit and not objection(edited, 0, context.mask.bind(Choice.auto())):
                call = edited
        parts[-1].slots.append(records.Slot(call, result))
    return parts


def _save_claims(claims: Claims, file: Path) -> records.Claims:
    """All saves of a turn name the folder beside the first, so that they share their claims."""
    claims.folder = claims.folder or Path(f"{file}.started")
    return records.Claims(claims.turn, claims.taken, str(claims.folder))


def _load_claims(saved: records.Saved, file: Path) -> Claims:
    if not saved.claims:
        return Claims(_digest([saved.key, saved.ids]), (), Path(f"{file}.started"))
    folder = Path(saved.claims.folder)
    if not os.access(folder.parent, os.W_OK):  # The file has moved, perhaps with that folder.
        folder = file.with_name(folder.name)
    return Claims(saved.claims.turn, saved.claims.taken, folder)


def _named(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike) or "\0" in str(os.fspath(path)):
        raise MaskingError(f"Pass a file's path, such as 'run.json', not {path!r:.60}.")
    return os.fspath(path)


def _parse(name: str) -> records.Saved:
    def damaged(cause: object) -> MaskingError:
        return MaskingError(f"{name} is damaged: {cause}. Load an earlier copy.")

    try:
        body = json.loads(Path(name).expanduser().read_bytes())
    except OSError as error:
        raise MaskingError(f"Can't read {name}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise damaged(f"it isn't whole JSON ({error})") from None
    if not isinstance(body, dict) or body.get("format") != FORMAT:
        raise MaskingError(f"{name} is not a saved conversation. Pass a file that save() wrote.")
    if isinstance(version := body.get("version"), int) and version not in VERSIONS:
        raise MaskingError(
            f"{name} is in version {version} of the format, and this release reads "
            f"up to version {VERSIONS[-1]}. Upgrade tool-masking."
        )
    if body.pop("sha256", None) != _digest(body):
        raise damaged("its content doesn't match its checksum")
    try:
        saved = TypeAdapter(records.Saved).validate_python(body)
    except ValidationError as error:
        first = error.errors()[0]
        raise damaged(f"at /{'/'.join(map(str, first['loc']))}, {first['msg'].lower()}") from None
    ends = [part.end for part in saved.parts]
    marked = SYSTEM in saved.marks and all(1 <= at <= len(ends) for at in saved.marks.values())
    if not marked or ends != sorted(ends) or ends[-1] != len(saved.ids):
        raise damaged("its parts, marks and ids don't agree")
    return saved


def _save_focus(context: Context) -> records.Focus | None:
    listed, ways = context.transcript.listed, [step.focus for step in context.steps]
    if listed is None and not any(ways):
        return None
    marks = {name: sorted(mark.listed) for name, mark in context.marks.items() if mark.listed}
    return records.Focus(None if listed is None else sorted(listed), marks, ways)


def _check_tokenizer(saved: records.Saved, vocabulary: Vocabulary, name: str) -> None:
    if saved.tokenizer != _tokenizer_digest(vocabulary):
        raise MaskingError(
            f"{name} was saved with another tokenizer, so its ids would be read as other text. "
            "Load it with a mask for the same model."
        )
    if not all(0 <= token < vocabulary.size for token in set(saved.ids)):
        raise MaskingError(f"{name} is damaged: it has ids of no token. Load an earlier copy.")


def _tool_changes(saved: dict[str, str], now: dict[str, str]) -> str:
    """Name the tools whose digests differ. The text is empty if none do."""
    changes = []
    for name in sorted({name for name, _ in saved.items() ^ now.items()}):
        how = "is new" if name not in saved else "has changed" if name in now else "is missing"
        changes.append(f"{name!r} {how}")
    return ", ".join(changes[:10]) + (f" and {len(changes) - 10:,} more" if changes[10:] else "")


def _save_policy(policy: Policy) -> records.Policy:
    def plain(choice: Choice | Chooser) -> records.Choice | None:
        if callable(choice) or choice.answer_model:
            return None
        keywords = {k: v for k in _KEYWORDS if (v := getattr(choice, k))}
        keywords |= {} if choice.leaves_think_open else {"think": choice.think}
        answer = {} if choice.answer is None else {"answer": choice.answer}
        return records.Choice(choice.mode, choice.patterns, keywords | answer)

    states = {name: plain(choice) for name, choice in policy.choices.items()}
    return records.Policy(states, policy.start, policy.final, policy.transitions())


def _load_policy(saved: records.Policy) -> Policy:
    states = {name: _load_choice(c) if c else _unsaved_function for name, c in saved.states.items()}
    return Policy(states, start=saved.start, final=saved.final, transitions=saved.transitions)


def _load_choice(saved: records.Choice) -> Choice:
    # In a save of version 0.1, `specified` with no pattern means every tool.
    patterns = saved.patterns or (("*",) if saved.mode == "specified" else ())
    choice: Choice = getattr(Choice, saved.mode)(*patterns, **saved.keywords)
    return choice


def _unsaved_function(conversation: Any) -> Choice:
    # Falling back to some other choice could allow a tool that the function would have withheld.
    raise MaskingError(
        f"The policy chose by a function or a pydantic model in the state {conversation.state!r}, "
        "and those aren't saved. Pass policy= to Conversation.load, or give step a choice."
    )


def _save_workspace(workspace: Workspace | None, folder: Path) -> records.Workspace | None:
    if workspace is None:
        return None
    root = workspace.root
    near = root.relative_to(folder) if root.is_relative_to(folder) else root
    settings = workspace.limit, workspace.preview, workspace.recite_every, workspace.folder.plan
    return records.Workspace(near.as_posix(), *settings)


def _load_workspace(
    saved: records.Workspace | None, given: Workspace | str | os.PathLike[str] | None, name: str
) -> Workspace | None:
    if saved is None:
        return None if given is None else as_workspace(given)
    if isinstance(given, Workspace):
        return given if given.folder.plan == saved.plan else with_plan(given, saved.plan)
    root = Path(name).expanduser().resolve().parent / saved.root if given is None else given
    if given is None and not os.path.isdir(root):
        raise MaskingError(
            f"{name} refers to the workspace {root}, which isn't there. "
            "Pass workspace= with the folder's new place."
        )
    found = Workspace(
        root, limit=saved.limit, preview=saved.preview, recite_every=saved.recite_every
    )
    return with_plan(found, saved.plan)


@once_per_vocabulary
def _tokenizer_digest(vocabulary: Vocabulary) -> str:
    return _digest([piece.hex() for piece in vocabulary.pieces])


def _tool_digests(mask: MaskParts) -> dict[str, str]:
    return {t.name: _digest([t.description, t.parameters])[:16] for t in mask.catalog.tools}


def _digest(value: object) -> str:
    return sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
