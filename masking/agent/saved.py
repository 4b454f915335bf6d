"""The saved form of a conversation. docs/saved-format.md describes it field by field."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

from pydantic import TypeAdapter, ValidationError

from masking.agent.atomic import write_atomically
from masking.agent.policy import Chooser, Policy, Transition, from_transitions
from masking.agent.stats import Compaction
from masking.agent.workspace import Workspace, built_in
from masking.choice import Choice, ChoiceLike, Mode
from masking.errors import MaskingError
from masking.prompt.transcript import SYSTEM, Context, Part

if TYPE_CHECKING:
    from masking.agent.conversation import Conversation
    from masking.mask import ToolMask
    from masking.tokenizer.vocabulary import Vocabulary

FORMAT = "tool-masking conversation"
VERSION = 1
_VOCABULARIES: WeakKeyDictionary[Vocabulary, str] = WeakKeyDictionary()
C = TypeVar("C", bound="Conversation")


@dataclass
class _Choice:
    mode: Mode
    patterns: tuple[str, ...]
    keywords: dict[str, Any]


@dataclass
class _Policy:
    states: dict[str, _Choice | None]
    start: str
    final: tuple[str, ...]
    transitions: list[Transition]


@dataclass
class _Workspace:
    root: str
    limit: int
    preview: int
    recite_every: int | None


@dataclass
class _Saved:
    tokenizer: str
    header: str
    tools: dict[str, str]
    built_in: list[str]
    key: str
    window: int | None
    template_kwargs: dict[str, Any]
    variation: int | None
    variation_templates: list[str] | None
    workspace: _Workspace | None
    policy: _Policy
    marks: dict[str, int]
    compactions: tuple[Compaction, ...]
    parts: list[Part]
    ids: list[int]


def write(conversation: Conversation, path: str | os.PathLike[str]) -> None:
    """Save a conversation."""
    target = Path(os.path.realpath(os.path.expanduser(_named(path))))
    mask, context, workspace = conversation._mask, conversation._context, conversation.workspace
    saved = _Saved(
        tokenizer=_tokenizer_digest(mask),
        header=mask._chat.layout.header,
        tools=_tool_digests(mask),
        built_in=built_in(mask._catalog),
        key=conversation.key,
        window=conversation._window.asked,
        template_kwargs=conversation._template_kwargs,
        variation=conversation._variation.seed,
        variation_templates=conversation._variation.sources,
        workspace=_save_workspace(workspace, target.parent) if workspace else None,
        policy=_save_policy(conversation._policy),
        marks=context.marks,
        compactions=context.compactions,
        parts=[*(replace(part, slots=()) for part in context.parts[:-1]), context.last],
        ids=[],
    )
    body = {"format": FORMAT, "version": VERSION, **asdict(saved), "ids": context.ids()}
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(target, json.dumps({**body, "sha256": _digest(body)}).encode() + b"\n")
    except OSError as error:
        raise MaskingError(
            f"Can't save to {os.fspath(path)}: {error.strerror}. Choose another path."
        ) from error


def read(
    cls: type[C],
    path: str | os.PathLike[str],
    model: Any,
    mask: ToolMask,
    policy: Policy | Chooser | ChoiceLike | None,
    workspace: Workspace | str | os.PathLike[str] | None,
    cache_salt: str | None,
) -> C:
    """Load a conversation."""
    name = _named(path)
    saved = _parse(name)
    _check_mask(saved, mask, name)
    conversation = cls(
        model,
        mask,
        policy=_load_policy(saved.policy) if policy is None else policy,
        workspace=_load_workspace(saved.workspace, workspace, name),
        variation=saved.variation,
        variation_templates=saved.variation_templates,
        window=saved.window,
        key=saved.key,
        cache_salt=cache_salt,
        template_kwargs=saved.template_kwargs,
    )
    parts = _under(conversation._policy, saved, name)
    conversation._resume(Context(parts, saved.marks, saved.compactions, saved.ids))
    return conversation


def _named(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike):
        raise MaskingError(f"Pass a file's path, such as 'run.json', not {path!r:.60}.")
    return os.fspath(path)


def _parse(name: str) -> _Saved:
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
    if isinstance(version := body.get("version"), int) and version != VERSION:
        raise MaskingError(
            f"{name} is in version {version} of the format, and this release reads "
            f"version {VERSION}. Upgrade tool-masking."
        )
    if body.pop("sha256", None) != _digest(body):
        raise damaged("its content doesn't match its checksum")
    try:
        saved = TypeAdapter(_Saved).validate_python(body)
    except ValidationError as error:
        first = error.errors()[0]
        raise damaged(f"at /{'/'.join(map(str, first['loc']))}, {first['msg'].lower()}") from None
    ends = [part.end for part in saved.parts]
    marked = SYSTEM in saved.marks and all(1 <= at <= len(ends) for at in saved.marks.values())
    if not marked or ends != sorted(ends) or ends[-1] != len(saved.ids):
        raise damaged("its parts, marks and ids don't agree")
    return saved


def _check_mask(saved: _Saved, mask: ToolMask, name: str) -> None:
    if saved.tokenizer != _tokenizer_digest(mask):
        raise MaskingError(
            f"{name} was saved with another tokenizer, so its ids would be read as other text. "
            "Load it with a mask for the same model."
        )
    if saved.header != mask._chat.layout.header:
        raise MaskingError(
            f"{name} was saved with another chat template, whose turns open with "
            f"{saved.header!r}. Give the mask the same template."
        )
    tools = _tool_digests(mask)
    # Another release may word the file tools otherwise, and no user could undo that.
    ours = {*saved.built_in} & {*built_in(mask._catalog)}
    if differing := sorted({tool for tool, _ in saved.tools.items() ^ tools.items()} - ours):
        tool = differing[0]
        how = "is new" if tool not in saved.tools else "differs" if tool in tools else "is missing"
        more = f", with {len(differing) - 1} more differences" if differing[1:] else ""
        raise MaskingError(
            f"{name} was saved with another catalog of tools: {tool!r} {how}{more}. "
            "Load it with a mask of the same tools, which its prompt lists."
        )


def _under(policy: Policy, saved: _Saved, name: str) -> list[Part]:
    """The parts, once it is sure that the conversation can go on from them under `policy`."""
    if len({*saved.policy.states, *saved.policy.final}) == 1:  # There was no state to remember.
        return [replace(part, state=policy._start) for part in saved.parts]
    for at in (len(saved.parts), *saved.marks.values()):
        if (state := saved.parts[at - 1].state) not in policy._names:
            raise MaskingError(
                f"{name} was saved in the state {state!r}, which this policy lacks. "
                "Add that state, or leave policy= out."
            )
    return saved.parts


def _save_policy(policy: Policy) -> _Policy:
    def plain(choice: Choice) -> _Choice:
        keywords = {k: getattr(choice, k) for k in ("deny", "max_calls", "think", "narrow")}
        return _Choice(choice.mode, choice.patterns, {k: v for k, v in keywords.items() if v})

    states = {name: None if callable(c) else plain(c) for name, c in policy._choices.items()}
    return _Policy(states, policy._start, policy._final, policy._transitions())


def _load_policy(saved: _Policy) -> Policy:
    states = {
        name: getattr(Choice, c.mode)(*c.patterns, **c.keywords) if c else _unsaved_function
        for name, c in saved.states.items()
    }
    return from_transitions(states, saved.start, saved.final, saved.transitions)


def _unsaved_function(conversation: Conversation) -> Choice:
    # Falling back to some other choice could allow a tool that the function would have withheld.
    raise MaskingError(
        f"The policy chose by a function in the state {conversation.state!r}, and functions aren't "
        "saved. Pass policy= to Conversation.load, or give step a choice."
    )


def _save_workspace(workspace: Workspace, folder: Path) -> _Workspace:
    root = workspace.root
    near = root.relative_to(folder) if root.is_relative_to(folder) else root
    return _Workspace(near.as_posix(), workspace.limit, workspace.preview, workspace.recite_every)


def _load_workspace(
    saved: _Workspace | None, given: Workspace | str | os.PathLike[str] | None, name: str
) -> Workspace | str | os.PathLike[str] | None:
    if saved is None or isinstance(given, Workspace):
        return given
    root = Path(name).expanduser().resolve().parent / saved.root if given is None else given
    if given is None and not os.path.isdir(root):
        raise MaskingError(
            f"{name} refers to the workspace {root}, which isn't there. "
            "Pass workspace= with the folder's new place."
        )
    return Workspace(
        root, limit=saved.limit, preview=saved.preview, recite_every=saved.recite_every
    )


def _tokenizer_digest(mask: ToolMask) -> str:
    vocabulary = mask._automaton.vocabulary
    if vocabulary not in _VOCABULARIES:
        _VOCABULARIES[vocabulary] = _digest([piece.hex() for piece in vocabulary.pieces])
    return _VOCABULARIES[vocabulary]


def _tool_digests(mask: ToolMask) -> dict[str, str]:
    return {t.name: _digest([t.description, t.parameters])[:16] for t in mask._catalog.tools}


def _digest(value: object) -> str:
    return sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
