"""The wall time and the right calls of a whole agent run, against llama-server and xgrammar.

Each measurement is saved as it ends, and one that `--out` already holds is not made again.
"""

import argparse
import json
import os
import platform
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from benchmarks.agent.decoding import compare
from benchmarks.agent.measure import ARMS, BACKENDS, SERVER, WARM_UP, Bench, Run
from benchmarks.agent.report import tables
from benchmarks.agent.restart import TOOLS, restart
from benchmarks.agent.server import FLAGS
from benchmarks.agent.workload import WORKLOADS, draw
from benchmarks.hallucination.bfcl import fetch, read_entries
from benchmarks.hallucination.cases import Json
from masking.errors import MaskingError

_PACKAGES = ("llama-cpp-python", "torch", "transformers", "llguidance", "xgrammar")
_TUNING_SEED = 1000  # No repeat has this task.


@dataclass
class Study:
    """Each part yields the name of a measurement once `results` holds it."""

    args: argparse.Namespace
    results: dict[str, Any]
    entries: list[tuple[Json, Json]]
    bench: Bench

    def tuning(self) -> Iterator[str]:
        """The start of a run, on one server for each set of flags."""
        for workload in self.args.workloads:
            if workload not in self.results["tuning"]:
                whole = draw(self.entries, workload, self.args.steps, _TUNING_SEED)
                task = replace(whole, steps=whole.steps[: self.args.tuning_steps])
                runs = self.bench.measure([(SERVER, flags) for flags in FLAGS], task)
                self.results["tuning"][workload] = dict(zip(FLAGS, runs, strict=True))
                yield f"{workload}, {SERVER}'s flags"

    def runs(self) -> Iterator[str]:
        """Each repeat has a task of its own."""
        for repeat in range(self.args.repeats):
            for workload in self.args.workloads:
                done = self.results["runs"].setdefault(workload, {})
                arms = [
                    (arm, self._flags(workload) if arm == SERVER else "")
                    for arm in self.args.arms
                    if len(done.setdefault(arm, [])) == repeat
                ]
                if arms:
                    task = draw(self.entries, workload, self.args.steps, repeat)
                    for (arm, _), run in zip(arms, self.bench.measure(arms, task), strict=True):
                        done[arm].append(run)
                    yield f"{workload}, run {repeat + 1}"

    def decoding(self) -> Iterator[str]:
        done = self.results["decoding"]
        for repeat in range(len(done), self.args.repeats):
            task = draw(self.entries, "subsets", self.args.decoding_steps, repeat)
            compare(*self.bench.transformers, WARM_UP, self.bench.clock)
            done.append(compare(*self.bench.transformers, task, self.bench.clock))
            yield f"decoding, run {repeat + 1}"

    def restart(self) -> Iterator[str]:
        for backend in BACKENDS:
            wanted = any(arm.startswith(backend) for arm in self.args.arms)
            if wanted and backend not in self.results["restart"]:
                task = draw(self.entries, "fixed", TOOLS, 0)
                starts = restart(self.bench, backend, task, self.args.repeats)
                self.results["restart"][backend] = starts
                yield f"restart, {backend}"

    def _flags(self, workload: str) -> str:
        if self.args.flags is not None:
            return str(self.args.flags)
        if not (tried := self.results["tuning"].get(workload)):
            raise MaskingError(f"{SERVER} isn't tuned yet. Run the part 'tuning', or give --flags.")
        return str(min(tried, key=lambda flags: self._projected(tried[flags])))

    def _projected(self, start: Run) -> float:
        """The seconds of a whole run. Only its first step has to read a fixed list."""
        first, *later = start["seconds"]
        return float(first + (self.args.steps - 1) * fmean(later or [first]))


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    if min(args.steps, args.repeats, args.tuning_steps, args.decoding_steps) < 1:
        parser.error("Steps and repeats must be 1 or more.")
    if args.clock == "cpu" and torch.get_num_threads() > 1:
        parser.error("--clock cpu needs OMP_NUM_THREADS=1")
    serves = "tuning" in args.parts or ("runs" in args.parts and SERVER in args.arms)
    if serves and not shutil.which(args.llama_server):
        parser.error(f"There is no program {args.llama_server!r}. Name it with --llama-server.")
    # Else transformers' peer copies its cache for each query head.
    os.environ.setdefault("TRANSFORMERS_SDPA_FORCE_GQA", "1")
    setup = {"model": args.model, "gguf": args.gguf.name, "clock": args.clock, "steps": args.steps}
    setup |= {"python": platform.python_version(), "threads": torch.get_num_threads()}
    setup |= {name: version(name) for name in _PACKAGES}
    results = {"setup": setup, "tuning": {}, "runs": {}, "decoding": [], "restart": {}}
    out = args.out or Path(__file__).parent / "results" / f"{args.gguf.stem}-{args.clock}.json"
    if out.exists() and (results := json.loads(out.read_text()))["setup"] != setup:
        parser.error(f"{out} was measured with another set-up. Give another --out.")
    out.parent.mkdir(parents=True, exist_ok=True)
    try:
        bench = Bench(args.model, args.gguf, args.llama_server, args.clock == "cpu")
        study = Study(args, results, read_entries(fetch()), bench)
        for part in args.parts:
            for done in getattr(study, part)():
                out.with_suffix(".partial").write_text(json.dumps(results) + "\n")
                out.with_suffix(".partial").replace(out)
                print(f"Measured: {done}", file=sys.stderr)
    except MaskingError as error:
        sys.exit(str(error))
    print(tables(results))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.agent", description=__doc__)
    add, parts = parser.add_argument, ["tuning", "runs", "decoding", "restart"]
    add("gguf", type=Path, help="a GGUF file of --model")
    add("--model", default="ibm-granite/granite-4.0-350m", help="one that writes Hermes calls")
    add("--llama-server", default=SERVER, metavar="PROGRAM")
    add("--flags", help="for llama-server, in place of the best that the tuning found")
    add("--parts", nargs="*", default=parts, choices=parts, help="none only prints the tables")
    add("--arms", nargs="+", default=list(ARMS), choices=ARMS, metavar="ARM", help=", ".join(ARMS))
    add("--workloads", nargs="+", default=WORKLOADS, choices=WORKLOADS)
    add("--steps", type=int, default=30, help="and as many tools")
    add("--repeats", type=int, default=3)
    add("--tuning-steps", type=int, default=6)
    add("--decoding-steps", type=int, default=10)
    add("--clock", default="wall", choices=["wall", "cpu"], help="cpu needs one thread")
    add("--out", type=Path, help="the JSON file of results (default: results/GGUF-CLOCK.json)")
    return parser


if __name__ == "__main__":
    main()
