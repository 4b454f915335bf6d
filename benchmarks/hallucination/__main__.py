"""Write the study's cases, for `masking eval`."""

import argparse
import json
from pathlib import Path

from benchmarks.hallucination import bfcl
from benchmarks.hallucination.cases import Json


def study_rows() -> list[Json]:
    """The reported cases. The long history is costly, so only the first catalog has it."""
    return [
        case.row(catalog=case.id.partition("-")[0])
        for case in bfcl.draw_cases(bfcl.read_entries(bfcl.fetch()), seed=0)
        if case.split == "test" and ("long" not in case.scenario or case.id.startswith("test0-"))
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.hallucination", description=__doc__)
    parser.add_argument("file", type=Path)
    lines = [json.dumps(row) + "\n" for row in study_rows()]
    parser.parse_args().file.write_text("".join(lines), "utf-8")


if __name__ == "__main__":
    main()
