"""The report's figures and its views, and the command."""

import json

import pytest
from scipy.stats import binomtest

from masking import MaskingError, evaluate
from masking.cli import main
from masking.evaluation.stats import Comparison, Rate
from tests import support
from tests.decoding.models import MASK, TOKENIZER
from tests.evaluation.support import OPEN, case


@pytest.mark.parametrize(
    "count, total", [(0, 1), (0, 40), (7, 40), (20, 40), (40, 40), (700, 1500)]
)
def test_intervals_and_tests_are_scipys(count, total):
    test = binomtest(count, total)
    assert Rate(count, total).interval == pytest.approx(test.proportion_ci(method="wilson"))
    assert Comparison(count, total - count, total + 5).p == pytest.approx(test.pvalue)


def test_a_rate_is_never_rounded_to_none_or_all():
    shares = [str(Rate(count, 500)).split()[0] for count in (0, 2, 5, 498, 500)]
    assert shares == ["0%", "<1%", "1%", ">99%", "100%"]


def test_a_group_cannot_steer_a_terminal():
    cases = [case(group="\x1b[2J\n"), case(group="été")]
    text = str(evaluate(None, cases, mask=MASK, arms={"own": lambda _: "No."}))
    assert r"'\x1b[2J\n': 1 case" in text and "été: 1 case" in text


@pytest.fixture(scope="module")
def report():
    cases = [case(expected=[OPEN], group="<b>$_$", metadata={"n": n, "arm": n}) for n in range(6)]
    cases += [case(expected=[], group="none"), case(group="none")]
    arms = {
        "calls": lambda _: support.call(*OPEN.values()),
        "zaps": lambda _: support.call("z", {}),
    }
    return evaluate(None, cases, mask=MASK, arms=arms)


def test_rates_and_comparisons(report):
    assert report.rate("calls", "right") == Rate(6, 8)
    assert report.rate("calls", "correct") == Rate(6, 7)
    assert report.rate("zaps", "unknown_tool") == report.rate("zaps", "hallucinated") == Rate(8, 8)
    assert report.where(case_arm=[0, 1]).rate("calls", lambda row: row["n"] == 1) == Rate(1, 2)
    assert report.compare("zaps", "calls") == Comparison(0, 6, 7)
    for ask in (lambda: report.rate("calls", "rihgt"), lambda: report.where(grup="none")):
        with pytest.raises(MaskingError, match="Did you mean"):
            ask()


def test_it_prints_shows_and_plots(report):
    lines = [line.split("  ") for line in str(report).splitlines()]
    cells = [[cell.strip() for cell in line if cell] for line in lines]
    assert ["right", "75% (41-93)", "0% (0-32)"] in cells
    assert ["correct", "+0 -6, p = 0.031"] in cells
    assert "<td>75% (41-93)</td>" in report._repr_html_() and "&lt;b&gt;" in report._repr_html_()
    figure = report.plot()
    assert [bar.get_width() for bar in figure.axes[0].patches[:2]] == [100, 0]
    assert len(figure.axes) == 2 and figure._repr_png_().startswith(b"\x89PNG")


def test_it_gives_its_rows_to_pandas(report):
    pytest.importorskip("pandas")
    frame = report.to_pandas()
    assert frame[frame.outcome == "hallucinated"].arm.tolist() == ["zaps"] * 8


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    support.tiny_model(TOKENIZER).save_pretrained("tiny")
    TOKENIZER.save_pretrained("tiny")
    rows = [{"prompt": "Go", "expected": [], "level": 1}, {"prompt": "Stop", "allowed": "shell_*"}]
    (tmp_path / "cases.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "tools.json").write_text(json.dumps(support.TOOLS))
    given = "--model tiny --tools tools.json --max-new-tokens 3"
    capsys.readouterr()
    return lambda line: (main(["eval", *given.split(), *line.split()]), *capsys.readouterr())


def test_the_command_saves_resumes_and_reports(command, tmp_path):
    code, table, _ = command("cases.jsonl --keep level")
    assert code == 0 and table.startswith("tiny, 2 cases") and "tokens computed" in table
    code, out, err = command("cases.jsonl --keep level --json")
    assert "Resuming eval-cases-tiny.jsonl after 2 cases" in err
    printed = json.loads(out)
    assert printed["rates"]["focus"]["overrun"]["count"] == 2 and printed["rows"][0]["level"] == 1
    assert command("--report eval-cases-tiny.jsonl --plot plot.svg")[:2] == (0, table)
    assert "overrun" in (tmp_path / "plot.svg").read_text()
    code, _, err = command("cases.jsonl --keep level --arms mask")
    assert code == 1 and "holds a run with arms" in err and "Loading" not in err


def test_a_model_given_by_name_resumes_the_commands_run(command):
    table = command("cases.jsonl --keep level --out run.jsonl")[1]
    given = {"tools": support.TOOLS, "keep": "level", "max_new_tokens": 3}
    for out in ("run.jsonl", None):
        assert str(evaluate("tiny", "cases.jsonl", out=out, **given)) == table.rstrip()


def test_a_bad_case_is_named_before_a_model_loads(command, tmp_path):
    code, out, err = command("cases.jsonl --model absent")
    assert (code, out) == (1, "") and err.startswith("masking: cases.jsonl, line 1: 'level'")
    assert not list(tmp_path.glob("eval-*"))
