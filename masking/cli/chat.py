"""`masking chat`: `Conversation.run` in a terminal, with the tools of MCP servers."""

import argparse
import json
import os
import re
import sys
from contextlib import suppress
from typing import Any

from masking.agent.conversation import Conversation
from masking.agent.loop import Limits, Observation, RunEvent
from masking.agent.stats import Compaction
from masking.agent.workspace import Workspace
from masking.choice import Choice
from masking.cli.setup import labelled, load_backend, load_mask, printable
from masking.errors import MaskingError, check_count
from masking.mask import ToolMask, parts_of
from masking.prompt.results import render
from masking.tools.catalog import Tool
from masking.tools.mcp import is_disconnection
from masking.turn import CallEnd, ReasoningDelta, RejectedCall, TextDelta, ToolCall, Turn

_HELP = "/tools lists the tools, /go resumes a run, Ctrl-C stops one, and /quit or Ctrl-D leaves."
_ENDINGS = {
    "cut_off": "The turn was cut off. Raise --max-new-tokens for longer ones.",
    "max_steps": "The run has taken --max-steps steps. /go resumes it.",
    "rejections": "No call could run in several turns.",
    "repeats": "The model kept repeating a call.",
}
_RESULT_SHOWN = 400  # Characters. The model reads all of it.
_INVISIBLE = re.compile(
    "[\xad\u061c\u200b-\u200f\u2028-\u202e\u2060-\u206f\ufeff\U000e0000-\U000e007f]"
)


def run(args: argparse.Namespace) -> int:
    try:
        from masking.cli.servers import connected, read_servers
    except ModuleNotFoundError as error:
        remedy = "In a checkout of tool-masking, run pip install '.[mcp]'."
        raise MaskingError(f"chat needs {error.name}. {remedy}") from None
    Limits(args.max_steps, None, None, args.tool_timeout)
    if args.max_new_tokens is not None:
        check_count("--max-new-tokens", args.max_new_tokens, 1)
    servers = read_servers(args.mcp, args.mcp_config)
    if not (servers or args.workspace):
        raise MaskingError("chat needs tools. Give --mcp 'COMMAND', --mcp-config or --workspace.")
    workspace = Workspace(args.workspace) if args.workspace else None
    with connected(servers) as tools:
        mask = load_mask(args, [*tools, *(workspace.tools if workspace else ())], focus=args.focus)
        catalog = {tool.name: tool for tool in parts_of(mask).catalog.tools}
        harmless = {name for name, tool in catalog.items() if tool.read_only}
        harmless |= {"file_read", "file_search", "file_list"} if workspace else set()
        conversation = _conversation(args, mask, _choice(args, mask, harmless), workspace)
        asked = {
            "all": set(catalog),
            "writes": catalog.keys() - harmless,
            "destructive": {name for name in catalog if catalog[name].destructive} - harmless,
            "never": set(),
        }
        return Chat(args, conversation, tools, catalog, asked[args.ask]).loop()


def _choice(args: argparse.Namespace, mask: ToolMask, harmless: set[str]) -> Choice | None:
    """None if no flag asks for one, so that a saved conversation keeps its own."""
    if not (args.allow or args.deny or args.read_only or args.think is not None):
        return None
    choice = Choice.auto(*args.allow or (), deny=args.deny, think=args.think)
    names = parts_of(mask).bind(choice).names  # It refuses a pattern that matches no tool.
    if not args.read_only:
        return choice
    if harmless.isdisjoint(names):
        raise MaskingError("No allowed tool is marked read-only. Name the safe ones with --allow.")
    return Choice.auto(harmless.intersection(names), think=args.think)


def _conversation(
    args: argparse.Namespace, mask: ToolMask, policy: Choice | None, workspace: Workspace | None
) -> Conversation:
    model = load_backend(args, stepwise=True)
    given: dict[str, Any] = {"policy": policy, "workspace": workspace}
    if args.save is None or not os.path.exists(os.path.expanduser(args.save)):
        return Conversation(model, mask, system=args.system, window=args.window, **given)
    conversation = Conversation.load(args.save, model, mask, window=args.window, **given)
    messages = conversation.messages
    if args.system is not None and messages[:1] != [{"role": "system", "content": args.system}]:
        raise MaskingError(f"{args.save} has another system prompt. Drop --system, or start anew.")
    print(f"Resuming {args.save}, which has {len(messages)} messages.", file=sys.stderr)
    return conversation


class Chat:
    """Reads the user's lines, shows each run, and asks about calls to the tools in `asked`."""

    def __init__(
        self,
        args: argparse.Namespace,
        conversation: Conversation,
        tools: list[Tool],
        catalog: dict[str, Tool],
        asked: set[str],
    ) -> None:
        self._args, self._conversation = args, conversation
        self._tools, self._catalog, self._asked = tools, catalog, asked
        self._streaming = ""  # The label of the text that is being printed.

    def loop(self) -> int:
        """The exit status, which is 1 if the last run didn't get to a reply."""
        self._save()  # If it can't be saved, nothing has been lost yet.
        if sys.stdin.isatty():
            with suppress(ImportError):
                import readline  # noqa: F401  It gives `input` line editing and a history.
            print(f"{len(self._catalog)} tools. {_HELP}", file=sys.stderr)
        for call in self._conversation.pending:
            self._print("pending", _spelled(call))
        status = 0
        while True:
            try:
                line = _read("> ")
                if line is None or line == "/quit":
                    return status
                if line == "/tools":
                    self._list_tools()
                elif re.fullmatch(r"/[a-z?]*", line) and line != "/go":
                    print(_HELP)
                elif line:
                    status = 1
                    status = self._run(None if line == "/go" else line)
            except KeyboardInterrupt:
                print(flush=True)
                self._streaming = ""
            finally:
                self._save()

    def _run(self, text: str | None) -> int:
        args, conversation = self._args, self._conversation
        limit = {"max_new_tokens": args.max_new_tokens} if args.max_new_tokens else {}
        try:
            if text is not None:
                if conversation.pending:  # The user has moved on.
                    conversation.run(self._tools, max_steps=0, approve=lambda _: False)
                conversation.add_user(text)
            outcome = conversation.run(
                self._tools,
                max_steps=args.max_steps,
                tool_timeout=args.tool_timeout,
                approve=self._approve,
                on_event=self._show,
                stream=True,
                **limit,
            )
        except MaskingError as error:
            self._end_line()
            if is_disconnection(error.__cause__):
                raise
            self._print("error", str(error))
            return 1
        if outcome.reason in _ENDINGS:
            self._print("stopped", _ENDINGS[outcome.reason])
        return int(outcome.reason in _ENDINGS)

    def _approve(self, call: ToolCall) -> object:
        if call.name not in self._asked:
            return True
        if not sys.stdin.isatty():  # The next line is a message, and was written before this call.
            return "Nobody is there to approve it."
        question = f"Run {_spelled(call)}? [y]es, [n]o, [a]lways for this tool, or a reason: "
        answer = _read(question)
        if (answer or "").casefold() in ("a", "always"):
            self._asked.discard(call.name)
            return True
        return answer

    def _show(self, event: RunEvent) -> None:
        match event:
            case TextDelta(text) | ReasoningDelta(text):
                label = "model" if isinstance(event, TextDelta) else "thought"
                if label != self._streaming:
                    self._end_line()
                shown = labelled(label, text)
                print(
                    shown[len(labelled("", "")) :] if self._streaming else shown, end="", flush=True
                )
                self._streaming = label
            case CallEnd(ToolCall() as call):
                self._print("call", _spelled(call))
            case CallEnd(RejectedCall() as rejected):
                self._print("rejected", f"{rejected.text}\n{rejected.message}")
            case Observation(_, result):
                self._save()
                text, failed, _ = render(result)
                more = f" ... ({len(text):,} characters)" if text[_RESULT_SHOWN:] else ""
                self._print("failed" if failed else "result", text[:_RESULT_SHOWN] + more)
            case Compaction(swapped=swapped):
                self._print("compact", f"{swapped} old results are now in the workspace.")
            case Turn():
                self._end_line()
                self._save()

    def _list_tools(self) -> None:
        for name, tool in self._catalog.items():
            summary = tool.description.strip().partition("\n")[0][:70]
            self._print("asks" if name in self._asked else "", f"{name}: {summary}")

    def _print(self, label: str, text: str) -> None:
        self._end_line()
        print(labelled(label, text), flush=True)

    def _end_line(self) -> None:
        if self._streaming:
            print(flush=True)
        self._streaming = ""

    def _save(self) -> None:
        if self._args.save is not None:
            self._conversation.save(self._args.save)


def _read(prompt: str) -> str | None:
    """The user's next line, or None at the end of the input."""
    try:
        return input(prompt if sys.stdin.isatty() else "").strip()
    except EOFError:
        print(end="\n" * sys.stdin.isatty())
        return None


def _spelled(call: ToolCall) -> str:
    """A whole call on one line, with nothing in it hidden from the person who approves it."""
    text = printable(f"{call.name} {json.dumps(call.arguments, ensure_ascii=False)}")
    return _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], text)
