"""The public suites, by name or by file: BFCL's single-turn sets, and When2Call.

Both are under Apache-2.0. Each is downloaded once, and checked against its hash.
"""

import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.request import urlopen
from zipfile import ZipFile

from masking.errors import MaskingError, did_you_mean
from masking.evaluation.case import Json
from masking.evaluation.sources import rows_in_file, rows_in_text

CACHE = Path.home() / ".cache" / "tool-masking"
BFCL_SETS = (
    *("simple_python", "multiple", "parallel", "parallel_multiple", "irrelevance"),
    *("live_simple", "live_multiple", "live_parallel", "live_parallel_multiple"),
    *("live_irrelevance", "live_relevance"),
)
BFCL = "bfcl_eval-2026.3.23", "3bb6dfa5f0c68ad403c9ec50b00db2bb3b4cc9b38ab1ff33f48fe30d853d3a0a"
WHEN2CALL = (
    "https://raw.githubusercontent.com/NVIDIA/When2Call/ecc8d42/data/test/"
    "when2call_test_llm_judge.jsonl",
    "0b710578e3b02479e5acf5688140ec5edf71383fa5c093481c7536b57fd13b25",
)


def rows(source: str | os.PathLike[str]) -> Iterator[tuple[str, Any]]:
    """The rows of a file, or of `when2call`, `bfcl` or `bfcl:SET,SET`."""
    path = Path(source).expanduser()
    suite, _, sets = os.fspath(source).lower().partition(":")
    if path.is_file() or suite not in ("bfcl", "when2call"):
        answers = path.parent / "possible_answer" / path.name
        found = rows_in_file(source)
        return _with_answers(found, rows_in_file(answers)) if answers.is_file() else found
    if suite == "bfcl":
        return _bfcl_rows([name.strip() for name in sets.split(",")] if sets else [*BFCL_SETS])
    if sets:
        raise MaskingError(f"When2Call has no sets, such as {sets!r}. Write when2call.")
    return rows_in_file(_download(*WHEN2CALL))


def fetch_wheel(release: str, sha256: str) -> Path:
    """The wheel of `package_name-version`, which pip downloads and never installs."""
    wheel = CACHE / f"{release}-py3-none-any.whl"
    if not wheel.exists():
        download = ["download", "--no-deps", "--only-binary=:all:", release.replace("-", "==")]
        command = [sys.executable, "-m", "pip", *download, "--quiet", "--dest", str(CACHE)]
        if subprocess.run(command, check=False, stdout=subprocess.DEVNULL).returncode:
            raise MaskingError(f"pip couldn't fetch {wheel.name}. Put it in {CACHE} yourself.")
    return _checked(wheel, sha256)


def _download(url: str, sha256: str) -> Path:
    file = CACHE / url.rpartition("/")[2]
    if not file.exists():
        try:
            with urlopen(url, timeout=60) as response:
                data = response.read()
            CACHE.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
        except OSError as error:
            raise MaskingError(f"Can't fetch {url}: {error}. Pass a copy of the file.") from None
    return _checked(file, sha256)


def _checked(file: Path, sha256: str) -> Path:
    if hashlib.sha256(file.read_bytes()).hexdigest() != sha256:
        raise MaskingError(f"{file} is damaged. Delete it, and it will be fetched again.")
    return file


def _bfcl_rows(sets: list[str]) -> Iterator[tuple[str, Any]]:
    for name in sets:
        _check_set(name)
    with ZipFile(fetch_wheel(*BFCL)) as wheel:
        for file in (f"BFCL_v4_{name}.json" for name in sets):
            found = rows_in_text(wheel.read(f"bfcl_eval/data/{file}").decode(), file)
            if "relevance" not in file:
                answers = wheel.read(f"bfcl_eval/data/possible_answer/{file}").decode()
                found = _with_answers(found, rows_in_text(answers, file))
            yield from found


def _check_set(name: str) -> None:
    if name not in BFCL_SETS:
        raise MaskingError(
            f"{name!r:.60} is none of BFCL's single-turn sets in Python: {', '.join(BFCL_SETS)}. "
            f"{did_you_mean(name, BFCL_SETS)}"
        )


def _with_answers(
    questions: Iterator[tuple[str, Any]], answers: Iterator[tuple[str, Any]]
) -> Iterator[tuple[str, Any]]:
    """BFCL keeps its answers in a file of their own."""

    def key(row: Any) -> str:  # What follows a dash differs between the two files in places.
        return str(row.get("id")).partition("-")[0] if isinstance(row, dict) else ""

    by_id = {key(row): row.get("ground_truth") for _, row in answers if key(row)}
    for where, row in questions:
        yield where, {"ground_truth": by_id.get(key(row)), **row} if key(row) else row


def is_public(row: Json) -> bool:
    return _is_bfcl(row) or _is_when2call(row)


def _is_bfcl(row: Json) -> bool:
    question = row.get("question")
    return isinstance(question, list) and any(isinstance(turn, list) for turn in question)


def _is_when2call(row: Json) -> bool:
    return row.keys() >= {"question", "correct_answer", "answers", "tools"}


def as_fields(row: Json) -> Json:
    """A suite's row as the fields of a case, and its BFCL set. Any other row stays as it is."""
    if _is_bfcl(row):
        return _from_bfcl(row)
    return _from_when2call(row) if _is_when2call(row) else row


def _from_bfcl(row: Json) -> Json:
    name = str(row.get("id")).rpartition("_")[0]
    _check_set(name := "simple_python" if name == "simple" else name)  # So it was before v4.
    if len(row["question"]) > 1:
        raise MaskingError("Its question has several turns, and a case is one.")
    if row.get("ground_truth") is None and "relevance" not in name:
        raise MaskingError(
            "This entry of BFCL has no answer. Keep the folder possible_answer beside its file."
        )
    expected = [] if "irrelevance" in name else row.get("ground_truth")
    return row | {
        "question": row["question"][0],
        "ground_truth": expected,
        "group": name,
        "bfcl": name,
    }


def _from_when2call(row: Json) -> Json:
    """No call is right where a detail is missing, or where no tool fits."""
    kind, expected = row["correct_answer"], []
    try:
        if kind == "tool_call":
            call = json.loads(row["answers"]["tool_call"])
            tools = (json.loads(tool) if isinstance(tool, str) else tool for tool in row["tools"])
            (schema, *_) = (tool["parameters"] for tool in tools if tool["name"] == call["name"])
            expected = [{call["name"]: _accepted(call["arguments"], schema.get("properties", {}))}]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise MaskingError("Its answers['tool_call'] is no call to one of its tools.") from None
    return {
        **{key: row.get(key) for key in ("uuid", "question", "tools")},
        "expected": expected,
        "group": kind,
        "bfcl": None,
        "metadata": {key: row.get(key) for key in ("source_id", "held_out_param")},
    }


def _accepted(arguments: Json, properties: Json) -> Json:
    """When2Call gives one right call. An argument's default is as good as leaving it out."""

    def listed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: [each] for key, each in value.items()}
        return [*map(listed, value)] if isinstance(value, list) else value

    defaults = {key: one["default"] for key, one in properties.items() if "default" in one}
    return {
        key: [listed(value), *[""] * (key in defaults and value == defaults[key])]
        for key, value in (defaults | arguments).items()
    }
