"""The README's examples, on the real model that they name."""

import re
from pathlib import Path

README = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")


def test_the_examples_do_what_they_say(capsys):
    one_turn, conversation = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    names = {}
    exec(one_turn, names)
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", one_turn)
    exec(conversation, names)
    messages = names["conversation"].messages
    called = [message["name"] for message in messages if message["role"] == "tool"]
    assert called == ["browser_open", "browser_scroll"] and messages[-1]["role"] == "assistant"
