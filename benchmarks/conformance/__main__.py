"""Count the valid inputs that pass a mask, and the invalid ones that don't."""

import argparse
import json
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tqdm import tqdm
from transformers import AutoTokenizer

from benchmarks.conformance import run, sources, suite, systems, wild


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.conformance", description=__doc__)
    inputs = parser.add_mutually_exclusive_group(required=True)
    inputs.add_argument("folder", type=Path, nargs="?", help="the suite's draft2020-12 tests")
    inputs.add_argument("--wild", action="store_true", help="real-world schemas, for us alone")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    options = parser.parse_args()
    groups = [] if options.wild else suite.load(options.folder)
    if not groups and not options.wild:
        parser.error(f"{options.folder} holds no test of the JSON Schema Test Suite.")
    options.out.mkdir(parents=True, exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    results = _by_source(tokenizer) if options.wild else _by_system(tokenizer, groups)
    versions = {name: version(name) for name in ("llguidance", "xgrammar", "outlines-core")}
    report = {"tokenizer": options.model, "versions": versions, "results": results}
    path = options.out / ("wild.json" if options.wild else "suite.json")
    path.write_text(json.dumps(report, indent=1) + "\n")
    print(run.table("source" if options.wild else "system", results))


def _by_system(tokenizer: Any, groups: list[suite.Group]) -> dict[str, Counter[str]]:
    under_test: dict[str, systems.System] = {
        "tool-masking": systems.Ours(tokenizer),
        "llguidance": systems.LLGuidance(tokenizer),
        "llguidance, lenient": systems.LLGuidance(tokenizer, lenient=True),
        "xgrammar": systems.XGrammar(tokenizer),
        "outlines": systems.Outlines(tokenizer),
    }
    return {name: run.score(system, tqdm(groups, name)) for name, system in under_test.items()}


def _by_source(tokenizer: Any) -> dict[str, Counter[str]]:
    ours = systems.Ours(tokenizer)
    results = {
        name: run.score(ours, tqdm(wild.groups(schemas()), name))
        for name, schemas in sources.SOURCES.items()
    }
    return {**results, "all": sum(results.values(), Counter())}


if __name__ == "__main__":
    main()
