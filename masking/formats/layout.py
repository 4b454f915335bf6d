"""The fixed text around a model's turns and calls."""

from dataclasses import dataclass

from masking.formats.call_format import CallFormat, TurnStart

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
RESULT_OPEN, RESULT_CLOSE = "<tool_response>", "</tool_response>"
THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
TAGS = (CALL_OPEN, CALL_CLOSE, RESULT_OPEN, RESULT_CLOSE, THINK_OPEN, THINK_CLOSE)


@dataclass(frozen=True)
class Layout:
    """How a chat template lays out an assistant turn.

    A call is `CALL_OPEN before_name NAME after_name ARGUMENTS after_arguments CALL_CLOSE`.
    """

    header: str
    """Opens an assistant turn. It starts with a control token, so text can't forge it."""
    end: str
    """The control token that ends an assistant turn."""
    before_name: str = '\n{"name": "'
    after_name: str = '", "arguments": '
    after_arguments: str = "}\n"
    separator: str = "\n"
    """Stands between two calls."""
    empty_think: str = ""
    """What the template writes after the header when thinking is off."""
    open_think: str = ""
    """What the template writes after the header when thinking is on."""

    def as_format(self) -> CallFormat:
        start = TurnStart(self.header, self.empty_think, self.open_think)
        return CallFormat(
            start,
            start,
            self.end,
            self.end,
            between_calls=self.separator,
            before_name=CALL_OPEN + self.before_name,
            after_name=self.after_name,
            after_arguments=self.after_arguments + CALL_CLOSE,
        )
