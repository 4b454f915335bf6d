"""The README's example, on the real model that it names."""

import re
from pathlib import Path

README = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")


def test_the_example_prints_what_it_says(capsys):
    example, names = re.findall(r"```python\n(.*?)```", README, re.DOTALL)[0], {}
    exec(example, names)
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", example)
    assert names["turn"] == names["mask"].parse(names["out"][0], names["choice"])
