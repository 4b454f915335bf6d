"""Follows Markdown's code fences and spans through a reply, since a call in one is only quoted.

Models also open and close a fence in the middle of a line, and nest one in another of its length.
"""

import re
from typing import NamedTuple

LONGEST_RUN = 8
"""Runs of backticks are told apart up to this length."""
_RUN, _RUN_OR_LINE, _RUN_OR_GAP = (re.compile(rb"`+|~+" + gap) for gap in (b"", b"|\n", rb"|\W"))
_BEGINS_FENCE = re.compile(rb"[\w\n\r<{\[]")
_IN_A_SENTENCE = re.compile(rb" [a-zA-Z]|[.,;)\x80-\xff]")
_GOES_ON = re.compile(rb"""[\w"'\\]""")  # The run starts an inner fence, or stands in a string.


class Code(NamedTuple):
    """The code that a position in a reply is in, if any."""

    run: bytes = b""
    """The backticks or tildes that opened it."""
    quotes: bool = False
    """Whether an opener in it is text. So it is in a fence, and in a span that starts like one."""
    doubtful: bool = False
    """Whether this is the word after backticks inside a line, which a sentence may only mention."""
    nested: bool = False
    """Whether an inner fence is open."""
    in_line: bool = False
    """Whether the line has had more than its indent."""

    @property
    def is_settled(self) -> bool:
        """Whether only a run or a line break can change anything."""
        return self.in_line and not self.doubtful

    def next_run(self, data: bytes, start: int, stop: int) -> re.Match[bytes] | None:
        """The first run, line break or end of a word before `stop` that could change the code."""
        in_span = self.run and not self.quotes
        runs = _RUN_OR_GAP if self.doubtful else _RUN_OR_LINE if in_span else _RUN
        return runs.search(data, start, stop)

    def through(self, text: bytes) -> "Code":
        """The code after text that opens and closes none."""
        _, line_break, line = text.rpartition(b"\n")
        in_line = bool(line.strip()) or (self.in_line and not line_break)
        return self if in_line == self.in_line else self._replace(in_line=in_line)

    def after(self, run: bytes, following: bytes, openers: bytes) -> "Code":
        """The code after a run, given the byte that follows it and the first bytes of openers."""
        run = run[:LONGEST_RUN]
        if self.doubtful and not run.startswith(b"`"):
            is_fence = not _IN_A_SENTENCE.match(run + following)
            return Code(self.run * is_fence, quotes=is_fence, in_line=run != b"\n")
        if run == b"\n":
            return Code()
        code = self._quoting(run, following) if self.quotes else self._open(run, following, openers)
        return code.through(run)

    def _open(self, run: bytes, following: bytes, openers: bytes) -> "Code":
        is_fence = run.startswith(b"```")
        if not self.in_line and (is_fence or run == b"~~~"):
            return Code(run, quotes=True)
        if is_fence and run != self.run and _BEGINS_FENCE.match(following):
            return Code(run, quotes=True, doubtful=following.isalpha())
        if run.startswith(b"~"):
            return self
        return Code() if self.run else Code(run, quotes=following in openers)

    def _quoting(self, run: bytes, following: bytes) -> "Code":
        if not run.startswith(self.run):
            return self
        if len(self.run) > 2 and _GOES_ON.match(following):
            return self._replace(nested=self.nested or not self.in_line)
        return self._replace(nested=False) if self.nested else Code()
