"""Follows Markdown's code fences and spans through a reply, since a call in one is only quoted."""

import re
from typing import NamedTuple

LONGEST_RUN = 8
"""Runs of backticks are told apart up to this length."""
_RUN, _RUN_OR_LINE = re.compile(rb"`+|~+"), re.compile(rb"`+|~+|\n")
_BEGINS_FENCE = re.compile(rb"[\w\n\r<{\[]")
_GOES_ON = re.compile(rb"""[\w"'\\]""")  # The run starts an inner fence, or stands in a string.


class Code(NamedTuple):
    """The code that a position in a reply is in, if any."""

    run: bytes = b""
    """The backticks or tildes that opened it."""
    quotes: bool = False
    """Whether an opener in it is text. So it is in a fence, and in a span that starts like one."""

    def next_run(self, data: bytes, start: int, stop: int) -> re.Match[bytes] | None:
        """The first run or line break before `stop` that could change anything."""
        in_span = self.run and not self.quotes
        return (_RUN_OR_LINE if in_span else _RUN).search(data, start, stop)

    def after(self, run: bytes, following: bytes, openers: bytes) -> "Code":
        """The code after a run, given the byte that follows it and the first bytes of openers."""
        run = run[:LONGEST_RUN]
        if self.quotes:
            inner = len(self.run) > 2 and _GOES_ON.match(following)
            return Code() if run.startswith(self.run) and not inner else self
        if (run.startswith(b"```") or run == b"~~~") and _BEGINS_FENCE.match(following):
            return self._replace(run=b"") if run == self.run else Code(run, quotes=True)
        if run.startswith(b"~"):
            return self
        return Code() if self.run else Code(run, quotes=following in openers)
