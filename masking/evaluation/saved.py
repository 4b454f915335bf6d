"""The file of a run: its settings on the first line, and then a line for each case as it ends."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from masking.errors import MaskingError
from masking.evaluation.case import Case, Json
from masking.evaluation.sources import read_text

_KIND = {"format": "masking-eval", "version": 1}


def read_saved(path: str | os.PathLike[str]) -> tuple[Json, dict[str, Json]]:
    """The settings, and each case's line by its id. A last line that was cut short is left out."""
    lines = [line for line in enumerate(read_text(path).split("\n"), 1) if line[1].strip()]
    settings, cases = None, {}
    for number, line in lines:
        try:
            value = json.loads(line)
        except (ValueError, RecursionError):
            if settings is not None and number == lines[-1][0]:
                break
            value = None
        match value:
            case {"format": "masking-eval", "version": 1, "settings": dict()} if settings is None:
                settings = value["settings"]
            case {"case": str(), "digest": str(), "number": int(), "rows": list()} if settings:
                cases[value["case"]] = value
            case _ if settings is not None:
                raise MaskingError(f"{path}, line {number} is damaged. Delete that line.")
            case _:
                break
    if settings is None:
        raise MaskingError(f"{path} holds no results of `masking eval`. Give another file.")
    return settings, cases


class Saved:
    """A run's file. Nothing is written to it before the first case has ended.

    Attributes:
        cases: the line of each case that has ended, by its id.
    """

    def __init__(self, path: str | os.PathLike[str] | None, cases: Iterable[Case]) -> None:
        self._path = None if path is None else Path(path).expanduser()
        self._settings: Json = {}
        self._is_open = False
        self.cases: dict[str, Json] = {}
        if self._path is None:
            return
        if self._path.suffix == ".gz":
            raise MaskingError(f"{path} can't be added to. Save to a .jsonl file.")
        self._size_left = _size(self._path)
        if self._size_left:
            self._settings, self.cases = read_saved(self._path)
        nearest = next(
            each for each in (self._path, *self._path.absolute().parents) if each.exists()
        )
        is_fit = nearest.is_file() if nearest == self._path else nearest.is_dir()
        if not (is_fit and os.access(nearest, os.W_OK)):
            raise MaskingError(f"Can't write {path}. Save to another file.")
        digests = {case.id: case.digest for case in cases}
        for name, line in self.cases.items():
            if line["digest"] != digests.get(name):
                change = "has changed since" if name in digests else "is not among these"
                raise self._refusal(f"other cases: {name!r} {change}")

    def check(self, settings: Json) -> None:
        """Refuse to resume a run that had other values for these settings."""
        for key, value in json.loads(json.dumps(settings, default=repr)).items():
            if self.cases and (before := self._settings.get(key)) != value:
                raise self._refusal(f"{key} = {before!r:.200}, and now it is {value!r:.200}")
            self._settings[key] = value

    @property
    def settings(self) -> Json:
        return self._settings

    def add(self, case: Case, number: int, rows: list[Json]) -> None:
        line = {"case": case.id, "digest": case.digest, "number": number, "rows": rows}
        try:
            if self._path:
                self._append(self._path.resolve(), line)
        except OSError as error:
            raise MaskingError(f"Can't write {self._path}: {error.strerror}.") from None
        self.cases[case.id] = line

    def _append(self, path: Path, line: Json) -> None:
        """Of two runs on one file, the first to write keeps it. Their rows would mix."""
        if _size(path) != self._size_left:
            raise MaskingError(
                f"{self._path} has changed during this run, as if another run writes to it. "
                "Wait for that one to end, or name another file with out= or --out."
            )
        if not self._is_open:
            self._rewrite(path)
        with path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
        self._size_left = _size(path)

    def _rewrite(self, path: Path) -> None:
        """Start from whole lines, whatever an interrupted run has left."""
        lines = [_KIND | {"settings": self._settings}, *self.cases.values()]
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
        partial.write_text("".join(json.dumps(line) + "\n" for line in lines), "utf-8")
        partial.replace(path)
        self._is_open = True

    def _refusal(self, difference: str) -> MaskingError:
        return MaskingError(
            f"{self._path} holds a run with {difference}. To resume it, use the same settings. "
            "To start anew, name another file with out= or --out."
        )


def _size(path: Path) -> int:
    """Every write of a run changes the size. A folder that syncs can change the time and inode."""
    return path.stat().st_size if path.is_file() else 0
