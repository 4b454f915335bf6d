"""A client of a server needs no torch."""

import json
import subprocess
import sys

from tests.serving.fake import MODEL
from tests.support import TOOLS, call

PROGRAM = """
import sys
sys.modules["torch"] = None  # Importing it now raises ImportError.

from masking import Choice, Conversation, Server, ToolMask, load_tools
from masking.cli import main

folder, tools, url, model = sys.argv[1:]
mask = ToolMask.from_pretrained(folder, load_tools(tools))
choice = Choice.specified("browser_*")
print(mask.structural_tag(choice)["type"])
server = Server(url, model)
print(mask.generate(server, [{"role": "user", "content": "Go"}], choice).calls[0].name)
conversation = Conversation(server, mask)
conversation.add_user("Go")
conversation.step(choice)
print(mask.parse(conversation.ids).calls[0].arguments)
main(["check", "--model", folder, tools])
"""


def test_the_remote_path_works_where_torch_cannot_be_imported(serve, small, tmp_path):
    fake, _ = serve(*[call("browser_open", {"url": "a.org"})] * 2)
    small.save_pretrained(tmp_path)
    (tools := tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    command = [sys.executable, "-c", PROGRAM, tmp_path, tools, fake.url, MODEL]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    tag, name, arguments, *report = done.stdout.splitlines()
    assert (tag, name, arguments) == ("structural_tag", "browser_open", "{'url': 'a.org'}")
    assert f"{len(TOOLS)} tools" in "\n".join(report)
