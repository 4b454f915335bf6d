"""Reading the parts of a history, for the APIs in which a turn is a list of them."""

from typing import Any

from masking.endpoint.errors import invalid
from masking.errors import MaskingError
from masking.prompt.messages import Message, read_messages

_MEDIA = {
    **dict.fromkeys(("image", "input_image"), "image"),
    **dict.fromkeys(("document", "input_file"), "file"),
}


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
