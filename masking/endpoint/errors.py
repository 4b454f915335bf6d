"""Failures, with OpenAI's statuses and in its shape."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from masking.errors import MaskingError

_LONGEST_MESSAGE = 2000  # One may quote a field of any size.


class ApiError(MaskingError):
    """What a client is told in place of a completion.

    Attributes:
        param: the field of the request that is at fault.
        code: a word for a program to act on.
    """

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        if len(message) > _LONGEST_MESSAGE:
            message = f"{message[: _LONGEST_MESSAGE // 2]} ... {message[-_LONGEST_MESSAGE // 2 :]}"
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        ours = self.status >= 500
        kind = "server" if ours else "rate_limit" if self.status == 429 else "invalid_request"
        fields = {"type": f"{kind}_error", "param": self.param, "code": self.code}
        return {"error": {"message": str(self), **fields}}

    def renamed(self, names: Mapping[str, str]) -> "ApiError":
        """The error for an API that has other names for the fields of chat completions."""
        if self.param is None or self.param not in names:
            return self
        param = names[self.param]
        return ApiError(self.status, str(self).replace(self.param, param, 1), param, self.code)


class TooLong(ApiError):
    """A prompt that leaves no room in the window."""

    def __init__(self, length: int, window: int | None) -> None:
        message = (
            f"messages: This model's maximum context length is {window} tokens, and the messages "
            f"and tools take {length}. Send fewer, or list fewer tools with masking.focus."
        )
        super().__init__(400, message, "messages", "context_length_exceeded")
        self.length, self.window = length, window


def invalid(param: str, cause: str, code: str = "invalid_value") -> ApiError:
    """A 400 for one field."""
    return ApiError(400, f"{param}: {cause}", param, code)


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Whatever the library refuses in this block is a 400 for the field `param`."""
    try:
        yield
    except ApiError:
        raise
    except MaskingError as error:
        raise invalid(param, str(error)) from None
    except RecursionError:
        raise invalid(param, "It is nested too deeply. Flatten it.") from None
