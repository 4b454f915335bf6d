"""Run the speed benchmark: `python -m benchmarks.speed`. It needs Linux."""

import argparse
import json
import multiprocessing
import os
import re
from importlib.metadata import version
from pathlib import Path
from platform import python_version
from statistics import median

from benchmarks.speed import breakdown, first_calls, lockstep, measure, report, scaling
from benchmarks.speed.contenders import CONTENDERS
from benchmarks.speed.isolation import isolated
from benchmarks.speed.workload import Json

_PACKAGES = ("xgrammar", "llguidance", "outlines-core", "torch", "transformers", "numpy")
_PROCESSES = 3
_TARGET_SIZE = 800


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10, 100, 800, 10_000])
    parser.add_argument("--engines", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS))
    parser.add_argument("--timeout", type=float, default=60, help="seconds for one measurement")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    parser.add_argument("--resume", action="store_true", help="keep what --out already holds")
    args = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}  # One core for all.
    multiprocessing.set_forkserver_preload([measure.__name__])
    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / "speed.json"
    results: Json = {"setup": _setup(), "engines": {}}
    if args.resume and path.exists():
        results = json.loads(path.read_bytes())

    def save() -> None:
        path.write_text(json.dumps(results, indent=1) + "\n")

    for size in sorted(args.sizes):
        for engine in args.engines:
            by_size = results["engines"].setdefault(engine, {})
            if str(size) not in by_size:
                print(f"{engine}, {size} tools", flush=True)
                # An engine that got no mask out of fewer tools won't get one out of more.
                failed = (smaller for smaller in by_size.values() if "first_mask" not in smaller)
                result = next(failed, None) or isolated(args.timeout, measure.times, engine, size)
                if "first_mask" in result:
                    result |= isolated(2 * args.timeout, measure.memory, engine, size, malloc=True)
                by_size[str(size)] = result
                save()
        _repeat_first_masks({e: results["engines"][e][str(size)] for e in args.engines}, size)
        save()
    if "scaling" not in results:
        results["scaling"] = isolated(10 * args.timeout, scaling.times)
        results["scaling"] |= isolated(10 * args.timeout, scaling.memory, malloc=True)
        results["scaling"] |= isolated(args.timeout, breakdown.first_mask, _TARGET_SIZE)
        save()
    if "lockstep" not in results:
        results["lockstep"] = isolated(10 * args.timeout, lockstep.steps, _TARGET_SIZE)
        save()
    if "first_calls" not in results:
        results["first_calls"] = isolated(10 * args.timeout, first_calls.times)
        save()
    report.plot(results, args.out / "speed.png")
    print(report.tables(results), report.lockstep(results["lockstep"]), sep="\n\n", end="\n\n")
    print(report.first_calls(results["first_calls"]))


def _repeat_first_masks(by_engine: Json, size: int) -> None:
    """A process has only one first mask, so a steady figure takes several. Engines take turns."""
    for _ in range(_PROCESSES - 1):
        for engine, result in by_engine.items():
            if "first_mask" not in result:
                continue
            seconds = result.setdefault("first_masks", [result["first_mask"]])
            if len(seconds) < _PROCESSES and sum(seconds) < 10:
                seconds.append(isolated(600, measure.first_mask, engine, size)["first_mask"])
                result["first_mask"] = median(seconds)


def _setup() -> Json:
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = {name: version(name) for name in _PACKAGES}
    return {"cpu": cpu[0] if cpu else "unknown", "python": python_version(), **versions}


if __name__ == "__main__":
    main()
