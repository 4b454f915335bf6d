import gzip
import json
import re

import pytest

from masking import MaskingError, load_tools
from tests.support import DATA, TOOLS, needs_data

CAFE = [*TOOLS, {"name": "café", "description": "Un café ☕"}]
TEXT = json.dumps(CAFE, indent=2, ensure_ascii=False)
SAVED = {
    "a byte-order mark": TEXT.encode("utf-8-sig"),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "PowerShell's UTF-16": TEXT.encode("utf-16"),
    "escapes": json.dumps(CAFE).encode(),
    "JSON Lines": "".join(json.dumps(one) + "\r\n" for one in CAFE).encode("utf-8-sig"),
    "what jq prints": "\n".join(json.dumps(one, indent=2) for one in CAFE).encode(),
    "an object": json.dumps({"tools": CAFE}).encode(),
    "JSON-RPC": json.dumps({"jsonrpc": "2.0", "id": 1, "result": {"tools": CAFE}}).encode(),
}


def essence(tools):
    return [(t.name, t.original_name, t.description, t.parameters) for t in tools]


@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_a_file_gives_the_same_tools_however_it_was_saved(tmp_path, data):
    path = tmp_path / "tools.json"
    path.write_bytes(data)
    assert essence(load_tools(path)) == essence(load_tools(str(path))) == essence(load_tools(CAFE))
    assert load_tools(path)[0].source == str(path)


def test_a_key_that_is_given_twice_is_named(tmp_path):
    (path := tmp_path / "tools.json").write_text('{"a": {"description": "1"}, "a": {"inputs": {}}}')
    with pytest.warns(UserWarning, match="key 'a' twice"):
        assert len(load_tools(path)) == 1


def test_prefixes_stack_and_the_original_name_stays():
    (tool,) = load_tools(load_tools({"name": "list"}, prefix="gh_"), prefix="work_")
    assert (tool.name, tool.original_name) == ("work_gh_list", "list")


@pytest.mark.parametrize(("prefix", "cause"), [('a"', "in its name"), (None, "must be a string")])
def test_a_bad_prefix_is_refused(prefix, cause):
    with pytest.raises(MaskingError, match=cause):
        load_tools(TOOLS, prefix=prefix)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'[\n{"name": "a"},\n{"name": "b",}]', "line 3, column .* after tool 'b'"),
        (b'[{"name": "a"', "line 1"),
        (b"", "holds no tools"),
        (b"[]", "holds no tools"),
        (b'{"tools": null}', "not a list of tools"),
        (b'{"mcpServers": {}}', "tool 1 has no 'name'.*mcpServers"),
        (b'{"openapi": "3.1.0", "paths": {}}', "tool 1 has no 'name'.*openapi"),
        (b'{"name": "app", "version": "1.0", "dependencies": {}}', "a manifest, not tools"),
        (b'{"name": "a", "description": "A.", "version": "1", "packages": []}', "a manifest"),
        (b'{"name": "a", "version": "1", "remotes": [{"url": "u"}]}', "a manifest"),
        (b'[{"role": "user", "content": "Hi"}]', "tool 1 has no 'name'.*role"),
        (b'{"type": "object", "properties": {}}', "tool 1 has no 'name'"),
        (b'{"id": 1}', "tool 1 has no 'name'"),
        (b'{"name": "a"}\n{"name": "b"\n', "line 3, column 1, in or after tool 'b'"),
        (b"# Tools\ntools:\n  - name: a\n", "not valid JSON at line 1, column 1.*near '# Tools"),
        (b"[[tools]]\nname = 'a'\n", "not valid JSON at line 1"),
        (b"import json\n", "not valid JSON at line 1"),
        (b"[{'name': 'a'}]", "line 1, column 3.*double quotes"),
        (b'[\n// Mine\n{"name": "a"}]', "line 2, column 1.*// Mine"),
        (b"<!DOCTYPE html>", "not valid JSON.*DOCTYPE.*Save the tools as JSON"),
        (b'event: message\ndata: {"tools": []}', "not valid JSON.*event: message"),
        (gzip.compress(b"[]", mtime=0), "not UTF-8 text"),
        (b'[{"name": "a"}, {"name": "b", "parameters": []}]', r"tool 'b' has \[\] at /parameters"),
        ('[{"name": "café"}]'.encode("cp1252"), "Save it as UTF-8"),
        (b"[" * 100_000, "nests too deeply"),
        (b"[" * 500 + b"]" * 500, "tool 1 is"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_bad_file_is_named_with_the_place(tmp_path, data, cause):
    path = tmp_path / "bad.json"
    path.write_bytes(data)
    with pytest.raises(MaskingError, match=f"{re.escape(str(path))}.*{cause}"):
        load_tools(path)


@pytest.mark.parametrize("name", ["absent.json", ""])
def test_a_file_that_cannot_be_read_is_named(tmp_path, name):
    with pytest.raises(MaskingError, match=f"Can't read .*{tmp_path.name}"):
        load_tools(tmp_path / name)


@needs_data
def test_the_real_catalogs_load_as_one():
    files = (DATA / "catalogs").glob("*.json")
    tools = [tool for path in files for tool in load_tools(path, prefix=f"{path.stem}_")]
    assert len({tool.name for tool in tools}) == 405
