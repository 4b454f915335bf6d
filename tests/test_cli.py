"""The `masking call` and `masking demo` commands."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from tqdm import tqdm

from masking.cli import main
from tests import support
from tests.serving import fake
from tests.support import TOOLS

CLOSE = ("--mode", "specified", "--allow", "*_close")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("model"), support.tokenizer("bytes")
    support.tiny_model(tokenizer).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def masking(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    (tmp_path / "empty.json").write_text("[]")
    invalid = support.tool("bad", {"a": {"type": "strung"}})
    (tmp_path / "invalid.json").write_text(json.dumps([*TOOLS, invalid]))

    def run(command, *args):
        return main([command, "--model", model, *args]), *capsys.readouterr()

    return run


def test_call_prints_the_turn(masking):
    args = ("--tools", "tools.json", *CLOSE, "--max-calls", "1", "Hi")
    code, out, _ = masking("call", *args)
    assert (code, out) == (0, "call     browser_close {}\nfinish   tool_calls\n")


def test_a_terminal_gets_a_bar_that_counts_the_prompts_tokens(masking, monkeypatch):
    args = ("--tools", "tools.json", *CLOSE, "--max-calls", "1", "Hi")
    start, at_once = tqdm.__init__, {"delay": 0, "mininterval": 0}
    monkeypatch.setattr(tqdm, "__init__", lambda *a, **given: start(*a, **given | at_once))
    assert " tokens/s" not in masking("call", *args)[2]
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    err = masking("call", *args)[2]
    total = re.search(r"a prompt of ([\d,]+) tokens", err)[1].replace(",", "")
    assert any(0 < int(done) < int(total) for done in re.findall(rf" (\d+)/{total} ", err))
    assert " tokens/s" in err


def test_call_asks_a_server(masking, model, monkeypatch):
    monkeypatch.setattr(fake, "MODEL", model)
    with fake.FakeServer(support.tokenizer("bytes"), support.call("browser_close", {})) as server:
        args = ("--tools", "tools.json", "--allow", "*_close", "--server", server.url, "Hi")
        code, out, _ = masking("call", *args)
    assert (code, out) == (0, "call     browser_close {}\nfinish   tool_calls\n")
    (body,) = server.bodies
    assert body["response_format"]["type"] == "structural_tag"


@pytest.mark.parametrize(
    ("flags", "then", "status", "last"),
    [
        ((), "It is at most 99.", 4, "text     It is at most 99."),
        ((), support.call("shell_kill", {"pid": 4}), 0, 'call     shell_kill {"pid": 4}'),
        (("--mode", "required"), None, 4, "maximum of 99"),
    ],
)
def test_call_tells_the_model_of_a_substitution(
    masking, model, monkeypatch, flags, then, status, last
):
    monkeypatch.setattr(fake, "MODEL", model)
    wish, tokenizer = support.call("shell_kill", {"pid": 420}), support.tokenizer("bytes")
    with fake.FakeServer(tokenizer, wish, *filter(None, [then])) as server:
        args = ("--tools", "tools.json", "--server", server.url, *flags, "Kill 420")
        code, out, _ = masking("call", *args)
    assert code == status and last in out and len(server.bodies) == 1 + bool(then)
    assert ("maximum of 99" in tokenizer.decode(server.bodies[-1]["prompt"])) == bool(then)


def test_call_prints_json_and_takes_files_under_prefixes(masking):
    files = ("--tools", "a_=tools.json", "--tools", "b_=tools.json")
    _, out, _ = masking(
        "call",
        *files,
        "--mode",
        "specified",
        "--allow",
        "b_*_scroll",
        "--max-calls",
        "1",
        "--json",
        "Hi",
    )
    (made,) = json.loads(out)["calls"]
    assert (made["name"], made["original_name"]) == ("b_browser_scroll", "browser_scroll")


def test_call_guards_against_a_substitution(masking):
    args = ("--tools", "tools.json", *CLOSE, "--max-calls", "1", "--json", "Hi")
    code, out, _ = masking("call", "--max-masked-mass", "0.5", *args)
    turn = json.loads(out)
    assert (code, turn["calls"], turn["rejected"][0]["reason"]) == (4, [], "substitution")
    assert len(json.loads(masking("call", "--max-masked-mass", "1", *args)[1])["calls"]) == 1


def test_call_lists_only_the_best_allowed_tools(masking):
    def ask(*args):
        _, out, err = masking("call", "--tools", "tools.json", "--max-new-tokens", "40", *args)
        return out, err, int(re.search(r"prompt of ([\d,]+)", err)[1].replace(",", ""))

    out, err, length = ask(
        "--mode", "required", "--top", "1", "--deny", "shell_*", "--max-calls", "1", "Kill or close"
    )
    assert "Focusing on browser_close ..." in err and out.startswith("call     browser_close {}")
    same = ("--allow", "browser_close", "--max-calls", "1", "Kill or close")
    assert ask("--focus", *same)[2] == length < ask(*same)[2] / 2


def test_a_warning_is_one_line(masking, tmp_path):
    (tmp_path / "page.json").write_text(json.dumps({"tools": TOOLS, "nextCursor": "2"}))
    code, _, err = masking("check", "page.json")
    assert (code, err.count("\n")) == (0, 1) and err.startswith("masking: warning: page.json ends")


def test_call_says_when_it_was_cut_off(masking):
    args = ("--tools", "tools.json", "--max-new-tokens", "3", "Hi")
    code, out, _ = masking("call", "--mode", "required", *args)
    assert code == 3 and "cut_off" in out and out.endswith("finish   length\n")
    assert masking("call", "--mode", "none", *args)[0] == 3


def test_under_auto_a_search_that_finds_nothing_leaves_a_reply(masking):
    args = ("--tools", "tools.json", "--top", "2", "--mode", "auto", "--max-new-tokens", "3", "Hi")
    _, out, err = masking("call", *args)
    assert "Focusing on no tool" in err and out.startswith("text ")


@pytest.mark.parametrize(
    ("args", "says"),
    [
        (["--tools", "tools.json", "--allow", "browsr_*"], "Did you mean 'browser_"),
        (["--tools", "tools.json", "--deny", "*"], "leaves no tool"),
        (["--tools", "tools.json", "--allow", "*", "--mode", "none"], "Drop --allow"),
        (["--tools", "tools.json", "--mode", "specified"], "needs --allow"),
        (["--tools", "tools.json", "--tools", "tools.json"], "browser_open"),
        (["--tools", "empty.json"], "empty"),
        (["--tools", "missing.json"], "missing.json"),
        (["--tools", "invalid.json", "--allow", "shell_*"], "invalid.json"),
        (["--tools", "tools.json", "--device", "abacus"], "--device cpu"),
        (["--tools", "tools.json", "--model", "./no/such/folder"], "./no/such/folder"),
        (["--tools", "tools.json", "--model", "."], "tokenizer.json"),
        (["--tools", "tools.json", "--server", ""], "URL"),
        (["--tools", "tools.json", "--max-new-tokens", "0"], "1 or more"),
        (
            ["--tools", "tools.json", "--top", "2", "--mode", "required"],
            "No allowed tool shares a word",
        ),
        (["--tools", "tools.json", "--top", "0"], "--top must be 1 or more"),
        (["--tools", "tools.json", "--top", "2", "--mode", "none"], "allows no tool"),
    ],
)
def test_an_error_is_one_line(masking, args, says):
    code, out, err = masking("call", *args, "Hi")
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert err.startswith("masking: ") and says in err


def test_damaged_weights_are_an_error_too(masking, model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    (copy / "model.safetensors").write_bytes(b"cut")
    code, _, err = masking("demo", "--model", str(copy))
    assert code == 1 and err.splitlines()[-1].startswith("masking: Can't load a model")


def test_the_demo_shows_every_mode(masking):
    code, out, _ = masking("demo")
    assert code == 0
    for part in ("No mask", ".auto()", ".required()", ".specified('shell_*')", ".none()", "a step"):
        assert part in out
    assert """prefill  '<tool_call>\\n{"name": "shell_'""" in out
    assert "'shell' of 1" in out and "finish" in out.partition("The faithful mask")[2]
    assert "finish" in out.partition("focus=True")[2]


def test_model_text_cannot_steer_the_terminal(masking, model, monkeypatch):
    monkeypatch.setattr(fake, "MODEL", model)
    with fake.FakeServer(support.tokenizer("bytes"), "é\x1b[2J\r\n\x9b.") as server:
        args = ("--tools", "tools.json", "--mode", "none", "--server", server.url, "Hi")
        _, out, _ = masking("call", *args)
    assert re.search(r"é\\x1b\[2J\\r\n *\\x9b\.", out)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "masking", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "demo" in done.stdout
    assert not {"torch", "transformers", "numpy"} & set(done.stderr.split())
