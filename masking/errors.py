"""The error that this package raises, and checks that many parts share."""

from collections.abc import Iterable
from difflib import get_close_matches
from inspect import get_annotations
from math import inf


class MaskingError(Exception):
    """Bad input, or a request that can't be met. The message gives the cause and the fix."""

    def __str__(self) -> str:
        """The message on one line, even if it quotes text that has line breaks."""
        return " ".join(line.strip() for line in super().__str__().splitlines())


class Fixed:
    """An object whose settings are read when it is made, so that a later one would be ignored.

    It takes one value for each attribute that its class annotates, and any for a private one.
    """

    _assignable: tuple[str, ...] = ()  # Those that are read at each use.

    def __setattr__(self, name: str, value: object) -> None:
        kind = type(self)
        is_subclass = not kind.__module__.startswith("masking.")  # Its attributes are its own.
        if name.startswith("_") or is_subclass or callable(getattr(kind, name, None)):
            return super().__setattr__(name, value)
        is_first = name not in vars(self) and any(name in get_annotations(c) for c in kind.__mro__)
        if not (is_first or name in self._assignable):
            raise AttributeError(
                f"{kind.__name__}.{name} can't be assigned. Pass a setting as a keyword, when you "
                "make the object or to the method that takes it."
            )
        super().__setattr__(name, value)


def check_flag(name: str, value: object) -> None:
    """Raise unless the argument `name` is a truth value. The text "false" would count as true."""
    if value not in (True, False):
        raise MaskingError(f"{name} must be True or False, not {value!r:.40}.")


def check_count(name: str, value: object, least: int, most: float = inf) -> None:
    """Raise unless the argument `name` is a whole number from `least` to `most`."""
    if type(value) is not int or not least <= value <= most:
        allowed = f"{least:,} or more" if most == inf else f"from {least:,} to {most:,}"
        raise MaskingError(f"{name} must be a whole number, {allowed}, not {value!r:.40}.")


def too_many_tools(tools: int, tokens: int, history: int, window: int) -> MaskingError:
    """The error for a list of tools that focus can't fit into the context window."""
    these = "this tool" if tools == 1 else f"these {tools:,} tools"
    beside = f" beside a history of {history:,}" if history > 0 and tokens < window else ""
    return MaskingError(
        f"Listing {these} takes {tokens:,} tokens, which{beside} leaves no room in a "
        f"window of {window:,}. Allow fewer, as with Choice.auto(mask.search(request))"
        f"{', or shorten the history' if beside else ''}."
    )


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A "Did you mean ...?" with the known names nearest to `word`, even if none is close."""
    by_folded = {name.casefold(): name for name in known}
    word = word.casefold()[:200]
    near = get_close_matches(word, by_folded) or get_close_matches(word, by_folded, cutoff=0)
    return f"Did you mean {', '.join(repr(by_folded[name]) for name in near)}?" if near else ""
