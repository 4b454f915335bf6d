"""The `masking check` command."""

import json
import subprocess
import sys

import pytest

from masking import Choice, ToolMask
from masking.cli import main
from tests import support
from tests.support import TOOLS, tool

ODD = tool("odd", {"x": {"type": "string", "pattern": r"^(a+)\1$"}})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    support.tokenizer("bytes").save_pretrained(folder)
    return str(folder)


@pytest.fixture
def check(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(tools, *args):
        (tmp_path / "tools.json").write_text(json.dumps(tools))
        return main(["check", "--model", folder, "tools.json", *args]), *capsys.readouterr()

    return run


def length(tools):
    mask = ToolMask(support.tokenizer("bytes"), tools)
    return mask.prompt([{"role": "user", "content": ""}], "auto")["input_ids"].shape[1]


def test_the_report_has_gaps_groups_and_tokens(check):
    code, out, _ = check([*TOOLS, ODD], "--json")
    report = json.loads(out)
    assert (code, report["tools"], report["prompt_tokens"]) == (0, 6, length([*TOOLS, ODD]))
    assert [(g["tool"], g["path"]) for g in report["gaps"]] == [("odd", "/properties/x/pattern")]
    groups = [(group["pattern"], len(group["tools"])) for group in report["groups"]]
    assert groups == [("browser_*", 3), ("shell_*", 2), (None, 1)]
    assert report["groups"][0]["tokens"] == report["prompt_tokens"] - length([*TOOLS[3:], ODD])


def test_the_report_reads_as_text(check):
    _, out, _ = check([*TOOLS, ODD])
    assert out.startswith(f"6 tools, {length([*TOOLS, ODD]):,} prompt tokens")
    assert "\nbrowser_*  " in out
    assert "\n  odd at /properties/x/pattern: pattern" in out
    assert check(TOOLS)[1].endswith("The mask enforces every keyword.\n")


def test_the_report_shows_a_call_and_whose_template_is_in_use(check):
    call = support.call("get_weather", {"city": "Oslo", "days": 2})
    report = json.loads(check(TOOLS, "--json")[1])
    assert report["template"] == "ours, since the model's own has no tools"
    assert report["sample_call"] == call
    shown = "Template: ours, since template='hermes'. A call:\n  " + call.replace("\n", "\n  ")
    assert shown in check(TOOLS, "--template", "hermes")[1]


def test_each_groups_pattern_selects_its_tools(check):
    names = ["getUser", "getRepo", "fs.read", "fs.write", "a[1", "a[2", "API-x", "API-y", "z"]
    tools = [tool(name) for name in names]
    groups = json.loads(check(tools, "my_gh_=tools.json", "--json")[1])["groups"]
    assert [g["pattern"] for g in groups] == ["my_gh_*", "API-*", "a[[]*", "fs.*", "get*", None]
    mask = ToolMask(support.tokenizer("bytes"), tools)
    for group in groups[1:-1]:
        allowed = mask.tool_choice(Choice.auto(group["pattern"]))["allowed_tools"]["tools"]
        assert [each["function"]["name"] for each in allowed] == group["tools"]


@pytest.mark.parametrize(
    ("schema", "place"),
    [
        ({"type": "strung"}, "/properties/x/type"),
        ({"$ref": "#/$defs/absent"}, "/properties/x/$ref"),
        ({"$ref": "https://example.invalid/schema.json"}, "/properties/x/$ref"),
    ],
)
def test_a_bad_schema_is_named_by_file_tool_and_path(check, schema, place):
    code, out, error = check([*TOOLS, tool("bad", {"x": schema})])
    assert (code, out, error.count("\n")) == (1, "", 1)
    assert all(part in error for part in ("tools.json", "'bad'", place))


def test_it_works_where_torch_cannot_be_imported(check, folder):
    expected = check([*TOOLS, ODD])[1]
    program = "import sys; sys.modules['torch'] = None; import masking.__main__"
    command = [sys.executable, "-c", program, "check", "--model", folder, "tools.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, expected)


def test_the_report_says_what_the_template_has_no_place_for(check, tmp_path):
    strict = "{{ raise_exception('Late') if 'system' in messages[1:] | map(attribute='role') }}"
    source = strict + support.HERMES_SOURCE.replace("tool | tojson", "tool.function.name")
    (tmp_path / "strict.jinja").write_text(
        source.replace(".name)", ".name ~ tool.function.description)")
    )
    _, out, _ = check(TOOLS[3:], "--template", "strict.jinja")
    assert "  A later system message becomes the user's.\n" in out
    assert "go into a description: shell_run, shell_kill.\n" in out
    moved = json.loads(check(TOOLS, "--json")[1])["moved"]
    assert moved == ["A speaker's name goes before the text."]
