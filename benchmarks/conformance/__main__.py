"""python -m benchmarks.conformance FOLDER, where FOLDER holds the suite's draft2020-12 tests."""

import argparse
import json
from importlib.metadata import version
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.conformance import run, suite, systems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument(
        "--out", type=Path, default=Path(__file__).parent / "results" / "suite.json"
    )
    options = parser.parse_args()
    groups = suite.load(options.folder)
    if not groups:
        parser.error(f"{options.folder} holds no test of the JSON Schema Test Suite.")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    under_test: dict[str, systems.System] = {
        "tool-masking": systems.Ours(tokenizer),
        "llguidance": systems.LLGuidance(tokenizer),
        "llguidance, lenient": systems.LLGuidance(tokenizer, lenient=True),
        "xgrammar": systems.XGrammar(tokenizer),
        "outlines": systems.Outlines(tokenizer),
    }
    results = {name: run.score(system, groups) for name, system in under_test.items()}
    versions = {name: version(name) for name in ("llguidance", "xgrammar", "outlines-core")}
    report = {"tokenizer": options.model, "versions": versions, "results": results}
    options.out.write_text(json.dumps(report, indent=1) + "\n")
    print(run.table(results))


if __name__ == "__main__":
    main()
