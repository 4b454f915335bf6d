"""The table of supported models."""

import re
import shutil
from dataclasses import replace

import pytest

from benchmarks.formats import trial
from benchmarks.formats.__main__ import END, START, main
from masking import ToolMask
from tests import support
from tests.formats.support import FOLDER, OWN, tokenizer_for


@pytest.mark.parametrize("name", OWN)
def test_a_template_of_each_shape_is_supported(name):
    assert trial.try_template(tokenizer_for(name)).problems == []


def test_a_mask_that_blocks_the_templates_call_is_found_out(monkeypatch):
    tools = [{**tool, "parameters": {"type": "object", "properties": {}}} for tool in trial.TOOLS]
    monkeypatch.setattr(trial, "TOOLS", tools)
    assert "blocks write_file" in trial.try_template(tokenizer_for("tagged")).problems[0]


def test_a_parser_that_loses_a_call_is_found_out(monkeypatch):
    parse = ToolMask.parse
    monkeypatch.setattr(ToolMask, "parse", lambda *given: replace(parse(*given), calls=[]))
    assert "write_file parses as" in trial.try_template(tokenizer_for("tagged")).problems[0]


def test_a_prefill_that_starts_another_call_is_found_out(monkeypatch):
    prompt = ToolMask.prompt

    def for_another_tool(mask, messages, choice):
        wrong = choice.patterns == ("write_file",) and choice.mode == "specified"
        return prompt(mask, messages, replace(choice, patterns=("list_*",)) if wrong else choice)

    monkeypatch.setattr(ToolMask, "prompt", for_another_tool)
    assert trial.try_template(tokenizer_for("tagged")).problems == [
        "the prefill of specified doesn't start the template's call"
    ]


def test_the_table_replaces_its_place_in_a_page(tmp_path, capsys):
    support.tokenizer("bytes").save_pretrained(tmp_path / "words")
    (folder := tmp_path / "templates").mkdir()
    shutil.copy(FOLDER / "tagged.jinja", folder)
    (folder / "plain.jinja").write_text("{{ tools }}{{ messages }}")
    (page := tmp_path / "page.md").write_text(f"Before\n{START}\nOld\n{END}\nAfter\n")
    main(
        [
            str(folder),
            "--model",
            str(tmp_path / "words"),
            "--page",
            str(page),
            "--turns",
            "2",
            "--cases",
            "3",
        ]
    )
    table, errors = capsys.readouterr()
    assert "| Tagged parameters | the model's own | tagged |\n" in table
    assert "| **Not supported** | refused | plain |\n\n1 of 2 templates are supported." in table
    assert re.search(r"\| Tagged parameters \| 1 \| 3 \| 0 \| 80 \| 0 \| \d \|", table)
    assert "plain: it is refused" in errors
    assert page.read_text() == f"Before\n{START}\n{table}{END}\nAfter\n"
