"""What each arm did with each case, and the folder that keeps it."""

import gzip
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.hallucination.arms import Request
from benchmarks.hallucination.cases import Case, Json
from benchmarks.hallucination.scoring import (
    CLOSE,
    OPEN,
    first_call,
    judge,
    judge_call,
    written_name,
)
from masking.errors import MaskingError
from masking.turn import ToolCall, Turn

RESULTS = Path(__file__).parent / "results"


@dataclass(frozen=True)
class Reply:
    """A turn, not yet judged."""

    request: Request
    text: str
    cut: bool
    calls: Sequence[ToolCall] | None = None
    """What our parser hands out, in our arms."""
    masked_mass: float | None = None
    spliced: bool = False
    vetoed: bool = False
    """Whether its call was rejected as a substitution."""

    @classmethod
    def of(cls, request: Request, turn: Turn, text: str) -> "Reply":
        """A repaired call is judged as it is handed out, and not as the model spelled it."""
        for call in turn.calls[:1]:
            if first_call(text) != (call.name, call.arguments):
                text = OPEN + json.dumps({"name": call.name, "arguments": call.arguments}) + CLOSE
        vetoed = any(rejected.reason == "substitution" for rejected in turn.rejected)
        cut, spliced = turn.finish == "length", bool(turn.usage and turn.usage.spliced)
        return cls(request, text, cut, turn.calls, turn.masked_mass, spliced, vetoed)


@dataclass(frozen=True)
class Attempt:
    text: str
    outcome: str
    lenient: str
    right_tool: bool
    """The right tool was allowed and named, whatever became of the arguments."""
    handed_out: list[str] | None
    """In our arms, the outcome of each call in `Turn.calls`."""
    masked_mass: float | None
    prompt_tokens: int
    computed_tokens: int | None
    """None for a turn under focus that was stopped early, and so reported no usage."""
    spliced: bool = False
    """Whether its history's cache was computed under other lists of tools."""


@dataclass(frozen=True)
class Record:
    id: str
    split: str
    scenario: str
    right_tool: str | None
    ranked_first: str | None
    attempts: dict[str, Attempt]
    """By `mode/arm`."""


def score(case: Case, replies: Iterable[Reply], ranked_first: str | None = None) -> Record:
    right = case.answer["name"] if case.answer else None
    attempts = {}
    for reply in replies:
        request, calls, mass = reply.request, reply.calls, reply.masked_mass
        length = len(request.prompt) + len(request.prefill)
        outcome, lenient = (
            "vetoed" if reply.vetoed else judge(case, reply.text, cut=reply.cut, lenient=on)
            for on in (False, True)
        )
        named = outcome not in ("abstained", "vetoed") and written_name(reply.text) == right
        attempts[f"{request.choice.mode}/{request.arm}"] = Attempt(
            text=reply.text,
            outcome=outcome,
            lenient=lenient,
            right_tool=named and right in case.allowed,
            handed_out=None
            if calls is None
            else [judge_call(case, call.name, call.arguments) for call in calls],
            masked_mass=None if mass is None else round(mass, 6),
            prompt_tokens=length,
            computed_tokens=None if request.cached is None else length - request.cached,
            spliced=reply.spliced,
        )
    return Record(case.id, case.split, case.scenario, right, ranked_first, attempts)


class Run:
    """A folder of results. Records are appended to a journal, and compressed when a run ends."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._about = folder / "run.json"
        self._journal = folder / "journal.jsonl"
        self._packed = folder / "records.jsonl.gz"
        self._unwritten: Json | None = None

    @property
    def about(self) -> Json:
        """The settings and versions that the results come from."""
        if not self._about.exists():
            raise MaskingError(f"{self.folder} holds no results. Run the benchmark first.")
        about: Json = json.loads(self._about.read_text("utf-8"))
        return about

    def begin(self, settings: Json, environment: Json) -> None:
        """Start, or resume if the results so far have the same `settings`."""
        if not self._lines():
            self._unwritten = settings | environment
            return
        for key, value in settings.items():
            if (before := self.about.get(key)) != value:
                raise MaskingError(
                    f"{self.folder} holds a run with {key}={before!r}, not {value!r}. "
                    "Pass another --out."
                )
        self.pack()

    def records(self) -> list[Record]:
        """One for each case, whose arms may have been run at different times."""
        records: dict[str, Record] = {}
        for line in self._lines():
            fields = json.loads(line)
            attempts = {key: Attempt(**one) for key, one in fields["attempts"].items()}
            if before := records.get(fields["id"]):
                attempts = before.attempts | attempts
                fields["ranked_first"] = fields["ranked_first"] or before.ranked_first
            records[fields["id"]] = Record(**fields | {"attempts": attempts})
        return list(records.values())

    def add(self, record: Record) -> None:
        if self._unwritten:  # Not before now, so that a run that can't start leaves nothing.
            self.folder.mkdir(parents=True, exist_ok=True)
            self._about.write_text(json.dumps(self._unwritten, indent=2) + "\n", "utf-8")
            self._journal.write_bytes(b"")
            self._unwritten = None
        with self._journal.open("ab") as journal:
            journal.write(json.dumps(asdict(record), separators=(",", ":")).encode() + b"\n")

    def pack(self) -> None:
        if self._journal.exists():
            partial = self._packed.with_suffix(".partial")
            content = b"".join(line + b"\n" for line in self._lines())
            partial.write_bytes(gzip.compress(content, mtime=0))
            partial.replace(self._packed)
            self._journal.unlink()

    def _lines(self) -> list[bytes]:
        packed = gzip.decompress(self._packed.read_bytes()) if self._packed.exists() else b""
        journal = self._journal.read_bytes() if self._journal.exists() else b""
        # A run that was killed can leave half a line, or lines that are in both files.
        return list(dict.fromkeys((packed + journal).split(b"\n")[:-1]))
