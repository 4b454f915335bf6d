"""Reading the parts of a history, for the APIs in which a turn is a list of them."""

from typing import Any

from masking.endpoint.errors import blaming, invalid
from masking.errors import MaskingError
from masking.prompt.messages import Message, read_messages
from masking.tools.deferred import loading_text
from masking.tools.definitions import as_tools

MAX_REPEATED = 2**23
_MEDIA = {
    **dict.fromkeys(("image", "input_image"), "image"),
    **dict.fromkeys(("document", "input_file"), "file"),
}


class Repeats:
    """The text that a request names and we write out. A small body could stand for gigabytes."""

    def __init__(self) -> None:
        self._length = 0

    def counted(self, text: str) -> str:
        self._length += len(text)
        if self._length > MAX_REPEATED:
            cause = (
                f"Written out where they are loaded, they take over {MAX_REPEATED:,} characters."
            )
            raise invalid("tools", f"{cause} Load fewer, or shorten them.")
        return text

    def loading(self, definitions: list[dict[str, Any]], *, searched: bool = True) -> str:
        """The text that loads these tools."""
        with blaming("tools"):
            return self.counted(loading_text(as_tools(definitions), searched=searched))


def content_of(message: dict[str, Any], path: str) -> str | list[Any]:
    """A message's content, which in these APIs is all that it holds."""
    for key in "tool_calls", "function_call", "tool_call_id":
        if message.get(key):
            cause = (
                "Only chat completions have it. Send calls and results as this API defines them."
            )
            raise invalid(f"{path}.{key}", cause, "unsupported_parameter")
    if message.get("role") == "assistant" and message.get("content", "") is None:
        return ""  # Bridges from chat completions write that for a turn of calls.
    if not isinstance(content := message.get("content"), str | list):
        raise invalid(f"{path}.content", "It must be a text, or a list of parts.")
    return content


def checked(message: Message, path: str) -> Message:
    """A message that the library can read. If it can't, the error has the client's own path."""
    try:
        read_messages([message])
    except MaskingError as error:
        raise invalid(path, str(error).replace("messages[0]", "It", 1)) from None
    return message


def without_media(result: Any, left_out: list[str]) -> Any:
    """A tool's result, with a note in place of each image or file, which is added to `left_out`.

    Agents have tools that return these. An error would come again at each of their later steps.
    """
    if not isinstance(result, list):
        return result
    blocks = []
    for block in result:
        kind = _MEDIA.get(str(block.get("type"))) if isinstance(block, dict) else None
        if kind:
            left_out.append(f"the {kind}s in tools' results")
        note = f"[{kind} left out: you can read only text]"
        blocks.append({"type": "text", "text": note} if kind else block)
    return blocks or ""
