"""The rows of a set of cases, wherever they are kept: in a file, a list, a dataset or a frame."""

import gzip
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from masking.errors import MaskingError

_BLANK = re.compile(r"\s*")
_TABLES = {".csv": "csv", ".tsv": "csv", ".parquet": "parquet", ".xlsx": "excel"}


def rows_of(source: Any) -> Iterator[tuple[str, Any]]:
    """Each row of a list, a dataset or a frame, after the words by which an error names it."""
    if is_frame := hasattr(source, "iterrows"):  # pandas has NaN for a missing field.
        source = source.astype(object).where(source.notna(), None).to_dict("records")
    for method in ("to_pylist", "to_dicts"):  # Arrow's and polars' tables iterate by column.
        source = getattr(source, method)() if hasattr(source, method) else source
    if isinstance(source, Mapping):
        raise MaskingError(
            f"cases is a mapping with the keys {list(source)!r:.80}. Pass a list of cases, or one "
            "split of a dataset."
        )
    if not isinstance(source, Iterable) or isinstance(source, bytes):
        raise MaskingError(
            f"cases is {source!r:.60}. Pass a file, a suite's name, a list or a dataset."
        )
    return ((f"cases[{index}]", _plain(row, is_frame)) for index, row in enumerate(source))


def _plain(value: Any, in_frame: bool) -> Any:
    """`value` with lists and dicts in place of arrays, tuples and an SDK's objects."""
    if isinstance(value, Mapping):
        return {key: _plain(each, in_frame) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each, in_frame) for each in value]
    if isinstance(value, type):
        return value
    if hasattr(value, "model_dump"):
        return value.model_dump(by_alias=True, exclude_none=True)
    if hasattr(value, "tolist"):
        return _plain(value.tolist(), in_frame)
    # In a frame, one missing value turns a column's integers into floats.
    return int(value) if in_frame and isinstance(value, float) and value.is_integer() else value


def rows_in_file(path: str | os.PathLike[str]) -> Iterator[tuple[str, Any]]:
    """Each row of JSON Lines or of a JSON array, after its file and line."""
    if reader := _TABLES.get(Path(path).suffix.lower()):
        raise MaskingError(
            f"{path} is no JSON. Save it as JSON Lines, or pass pandas.read_{reader}(path) to "
            "masking.evaluate."
        )
    return rows_in_text(read_text(path), os.fspath(path))


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        data = Path(path).expanduser().read_bytes()
        data = gzip.decompress(data) if Path(path).suffix == ".gz" else data
        return data.decode(json.detect_encoding(data))
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise MaskingError(f"Can't read {path}: {cause}. Check the path.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise MaskingError(f"{path}, line {line}: This is not UTF-8. Save it as UTF-8.") from None


def rows_in_text(text: str, name: str) -> Iterator[tuple[str, Any]]:
    def after_blanks(at: int) -> int:
        return _BLANK.match(text, at).end()  # type: ignore[union-attr]

    text = text.replace("\r\n", "\n").replace("\r", "\n")
    decoder, line, counted = json.JSONDecoder(object_pairs_hook=_object), 1, 0
    at = after_blanks(0)
    in_array = text.startswith("[", at)
    at = after_blanks(at + in_array)
    stop = len(text.rstrip())
    if in_array and not text.endswith("]", 0, stop):
        raise MaskingError(f"{name} ends before its array is closed, so cases may be missing.")
    while at < stop - in_array:
        line, counted = line + text.count("\n", counted, at), at
        try:
            row, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise MaskingError(
                f"{name}, line {line}: This is not valid JSON ({error}). Write one case on each "
                "line, or all in one array."
            ) from None
        yield f"{name}, line {line}", row
        at = after_blanks(end)
        at = after_blanks(at + 1) if text.startswith(",", at) else at


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    made = dict(pairs)
    if len(made) < len(pairs) and (lost := [key for key, value in pairs if value != made[key]]):
        raise ValueError(f"the key {lost[0]!r:.60} has two values")
    return made
