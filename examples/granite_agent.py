"""A small agent on a local model, with a policy, a workspace and a tool that fails.

python examples/granite_agent.py
"""

import sys
from tempfile import TemporaryDirectory

from transformers import AutoModelForCausalLM, PreTrainedModel

from masking import Choice, Conversation, Policy, ToolMask, Turn, Workspace
from masking.agent import Observation

MODEL = "ibm-granite/granite-4.0-350m"
RULES = [f"Rule {n}: keep the receipt and the packaging of item type {n}." for n in range(1, 200)]
RULES[120] = "A refund is paid within 14 days."


def web_open(url: str) -> str:
    """Open a web page."""
    raise ConnectionError(f"{url} does not answer")


def archive_open(url: str) -> str:
    """Open the archived copy of a web page."""
    return "\n".join(["Terms of sale", *RULES])


def search_stored_pages(conversation: Conversation) -> Choice:
    """The model may search, and only in files that exist."""
    assert conversation.workspace
    path = {"enum": conversation.workspace.files()}
    return Choice.specified("file_search", max_calls=1, narrow={"file_search": {"path": path}})


POLICY = Policy(
    {
        "browse": Choice.specified("web_*", max_calls=1),
        "recover": Choice.specified("archive_*", max_calls=1),
        "search": search_stored_pages,
        "answer": Choice.none(),
    },
    on_error={"browse": "recover"},
    on_call={"*": {"*_open": "search"}, "search": {"file_search": "answer"}},
    on_reply={"answer": "done"},
    final="done",
)


def show(event: object) -> None:
    if isinstance(event, Turn):
        for call in event.calls:
            print(f"call    {call.name}({call.arguments})")
    if isinstance(event, Observation):
        print(f"result  {event.result!r:.100}")


def work(model: PreTrainedModel, name: str, folder: str) -> Conversation:
    workspace = Workspace(folder, limit=1000)
    tools = [web_open, archive_open]
    mask = ToolMask.from_pretrained(name, [*tools, *workspace.tools])
    conversation = Conversation(model, mask, policy=POLICY, workspace=workspace)
    conversation.add_user("Look for 'refund' in https://shop.example/terms. When is it paid?")
    outcome = conversation.run(tools, max_steps=8, on_event=show, max_new_tokens=80)
    print(f"answer  {outcome.text}\nended   {outcome.reason}\n{conversation.stats}")
    return conversation


if __name__ == "__main__":
    name = sys.argv[1] if sys.argv[1:] else MODEL
    with TemporaryDirectory() as folder:
        work(AutoModelForCausalLM.from_pretrained(name, dtype="float32"), name, folder)
