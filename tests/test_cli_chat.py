"""`masking chat`, with a scripted model and a real MCP server."""

import json
import shlex
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from masking import ToolMask
from masking.cli import main
from tests import support
from tests.agent import mcp_server
from tests.agent.support import following
from tests.support import call

COMMAND = [sys.executable, mcp_server.__file__]
BY_COMMAND = "--mcp", shlex.join(COMMAND)
LOOK, ADD = call("look", {}), call("add", {})


@pytest.fixture
def chat(tmp_path, monkeypatch, capsys):
    """Runs the command. `typed` are the user's lines, or exceptions for `input` to raise."""
    monkeypatch.chdir(tmp_path)
    support.tokenizer("bytes").save_pretrained("model")

    def run(turns, typed, *flags, terminal=True, server=BY_COMMAND):
        lines = iter(typed)

        def read(prompt):
            if not isinstance(line := next(lines, EOFError), str):
                raise line
            print(prompt + line)
            return line

        model = following(*turns, mask=ToolMask(support.tokenizer("bytes"), mcp_server.TOOLS))
        monkeypatch.setattr("masking.backends.models.load_model", lambda *_: model)
        monkeypatch.setattr("builtins.input", read)
        monkeypatch.setattr(sys.stdin, "isatty", lambda: terminal)
        # The SDK keeps the `sys.stderr` of its import, which pytest may since have closed.
        monkeypatch.setattr("mcp.client.stdio.stdio_client.__wrapped__.__defaults__", (None,))
        return main(["chat", "--model", "model", *server, *flags]), *capsys.readouterr()

    return run


def test_it_streams_asks_about_writes_and_resumes_under_the_same_rules(chat):
    turns = f"{LOOK}\n{ADD}", ADD, "Two\nlines \x1b[2J", ADD, "Done."
    typed = "Go.", "Not yet.", "y", "More.", KeyboardInterrupt
    code, out, _ = chat(turns, typed, "--save", "chat.json", "--deny", "die")
    question = "Run add {}? [y]es, [n]o, [a]lways for this tool, or a reason: "
    assert out.splitlines()[:12] == [
        *("> Go.", "call     look {}", "call     add {}", "result   look ran in no shop"),
        *(f"{question}Not yet.", "failed   This call was not run. Not yet."),
        *("call     add {}", f"{question}y", "result   add ran in no shop"),
        *("model    Two", "         lines \\x1b[2J", "> More."),
    ]
    assert code == 1
    code, out, _ = chat(turns, ["/go", "A", "/tools", "/quit"], "--save", "chat.json")
    assert code == 0 and out.startswith("pending  add {}") and out.count("add ran") == 1
    assert "model    Done." in out and "\n         add:" in out and "asks     wait:" in out
    with open("chat.json") as saved:
        assert json.load(saved)["policy"]["states"]["work"]["keywords"] == {"deny": ["die"]}


def test_a_piped_line_is_never_taken_for_an_approval(chat, tmp_path, monkeypatch):
    monkeypatch.setenv("TOWN", "Oslo")
    entry = {"command": COMMAND[0], "args": COMMAND[1:], "env": {"SHOP": "${TOWN}"}}
    servers = {"shop": entry, "old": {"disabled": True}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    turns = f"{LOOK}\n{ADD}", "Sorry.", "Yes what?"
    code, out, _ = chat(turns, ["Go.", "y"], terminal=False, server=("--mcp-config", "mcp.json"))
    assert code == 0 and "look ran in Oslo" in out and "Yes what?" in out and "add ran" not in out


def test_a_slow_tool_times_out_and_a_dead_server_ends_the_chat(chat):
    flags = "--ask", "never", "--tool-timeout", "0.2"
    code, out, err = chat([call("wait", {}), call("die", {})], ["Go."], *flags)
    assert code == 1 and "timed out" in out
    assert err.splitlines()[-1].startswith("masking: The connection to the MCP server")


@pytest.mark.parametrize(
    ("config", "says"),
    [
        ("", "lists no servers"),
        ('{"mcpServers": {}}', "needs tools"),
        ('{"mcpServers": {"a": {"env": {"KEY": "s3cret"},}}}', "not valid JSON at line 1"),
        ('{"mcpServers": {"a": {"command": "x", "disabledTools": []}}}', "/disabledTools"),
        ('{"mcpServers": {"a": {"args": ["s3cret"]}}}', "a command or a url"),
        ('{"mcpServers": {"a": {"command": "${NOT_SET_HERE}"}}}', "variable NOT_SET_HERE"),
        ('{"mcpServers": {"a": {"command": "./missing", "args": ["s3cret"]}}}', "./missing"),
    ],
)
def test_a_bad_server_is_one_line_that_shows_no_key(chat, tmp_path, config, says):
    (tmp_path / "mcp.json").write_text(config)
    code, _, err = chat(["Hi."], [], server=("--mcp-config", "mcp.json"))
    assert code == 1 and says in err.splitlines()[-1] and "s3cret" not in err


@pytest.mark.parametrize("kind", ["http", "sse"])
def test_a_servers_key_reaches_no_proxy_and_no_error(chat, tmp_path, monkeypatch, kind):
    class Refuses(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.path, self.headers["x-key"]))
            self.send_error(401)

        do_POST, log_message = do_GET, lambda *_: None

    asked = []
    with HTTPServer(("127.0.0.1", 0), Refuses) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("http_proxy", root)  # A proxy is asked for the whole URL.
        monkeypatch.setenv("no_proxy", "")
        entry = {"type": kind, "url": f"{root}/s3cret/mcp", "headers": {"x-key": "k"}}
        (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"a": entry}}))
        code, _, err = chat(["Hi."], [], server=("--mcp-config", "mcp.json"))
        server.shutdown()
    assert set(asked) == {("/s3cret/mcp", "k")}
    assert code == 1 and "Can't use the MCP server" in err and "s3cret" not in err
