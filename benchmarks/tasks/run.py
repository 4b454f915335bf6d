"""The sample of tasks, and running those of them that have no record yet."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import ZipFile

from masking.errors import MaskingError
from masking.evaluation.suites import CACHE

ARMS = ("unmasked", "masked")
_APIS = ["TradingBot"]
# All that the two handlers and the checker import. BFCL's own list takes gigabytes.
_NEEDS = (
    *("filelock", "mpmath", "openai", "overrides", "requests", "tenacity", "tree_sitter==0.21.3"),
    *("tree-sitter-java==0.21.0", "tree-sitter-javascript==0.21.4"),
)


def sample(wheel: Path, count: int) -> list[str]:
    """Tasks on the shortest catalog. A smaller sample starts a larger one.

    Every eighth is from `miss_func`, where a tool is added in mid-task.
    """

    def shuffled(category: str) -> list[str]:
        with ZipFile(wheel) as files:
            lines = files.read(f"bfcl_eval/data/BFCL_v4_multi_turn_{category}.json").splitlines()
        ids = [task["id"] for task in map(json.loads, lines) if task["involved_classes"] == _APIS]
        return Random(category).sample(ids, len(ids))

    base, missing = shuffled("base"), shuffled("miss_func")
    starts = enumerate(range(0, len(base), 7))
    tasks = [task for n, at in starts for task in (*base[at : at + 7], missing[n])]
    return tasks[:count]


def read(path: Path) -> list[dict[str, Any]]:
    return [*map(json.loads, path.read_text().splitlines())] if path.exists() else []


def install(wheel: Path) -> Path:
    """The Python of an environment with BFCL, which is made once."""
    home = CACHE / wheel.stem
    python, done = home / "bin" / "python", home / "installed"
    if not done.exists():
        pip = [str(python), "-m", "pip", "install", "--quiet", "--no-compile"]
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([*pip, *_NEEDS], check=True)
        subprocess.run([*pip, "--no-deps", wheel], check=True)
        done.touch()
    return python


@contextmanager
def serving(model: str, dtype: str) -> Iterator[str]:
    """`masking serve` on a free port of loopback. Gives the base URL."""
    flags = ["--model", model, "--dtype", dtype, "--port", "0", "--cache-bytes", str(2**32)]
    command = [sys.executable, "-m", "masking", "serve", *flags]
    env = {**os.environ, "MASKING_SERVE_KEY": ""}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as server:
        try:
            urls = (re.match('base_url = "(.+)"', line) for line in server.stdout or ())
            if not (url := next(filter(None, urls), None)):
                raise MaskingError("masking serve didn't start.")
            yield url[1]
        finally:
            server.terminate()


def run(python: Path, job: dict[str, Any], records: Path) -> None:
    """The harness appends to `records`. What else BFCL writes goes to a folder that is deleted."""
    harness = Path(__file__).resolve().with_name("harness.py")
    with TemporaryDirectory() as scratch, records.open("a") as out:
        env = {"BFCL_PROJECT_ROOT": scratch}
        given = json.dumps(job).encode()
        subprocess.run([python, harness], input=given, stdout=out, cwd=scratch, env=env, check=True)
