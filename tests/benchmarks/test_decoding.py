import json
import math
from itertools import count
from zipfile import ZipFile

from benchmarks.decoding import passes
from benchmarks.decoding.measure import measure
from benchmarks.decoding.report import table
from benchmarks.decoding.requests import CATEGORIES, Request, draw
from tests.decoding.models import MASK, TOKENIZER, scripted
from tests.support import ASK, TOOLS, call


def test_the_arms_write_the_same_call_in_ever_fewer_passes():
    model = scripted(call("browser_open", {"url": "example.com"}), ASK)
    row = measure(model, TOKENIZER, Request("one", ASK, TOOLS), 1, count().__next__)
    free, plain, forced, fast = row["arms"].values()
    assert all(arm["same"] for arm in row["arms"].values())
    assert free["passes"] == plain["passes"] == plain["tokens"]
    assert plain["fed"] == forced["fed"] < row["prompt_tokens"]  # No arm reads the prompt again.
    assert plain["passes"] > forced["passes"] > fast["passes"] == 1
    assert f"| 1 | {plain['passes']}.0× |" in table([row])


def test_forced_tokens_only_is_the_engine_without_a_drafter(monkeypatch):
    model = scripted(call("browser_open", {"url": "example.com"}), ASK)
    request = Request("one", ASK, TOOLS)
    forced = measure(model, TOKENIZER, request, 0, count().__next__)["arms"]["forced tokens only"]
    monkeypatch.setattr("masking.engine.sequence.Drafter", lambda *_: None)
    undrafted = measure(model, TOKENIZER, request, 0, count().__next__)["arms"]["mask.generate"]
    assert forced["passes"] == undrafted["passes"] > 1


def test_the_passes_of_one_turn_are_counted_on_another_kind_of_cache():
    turn = MASK.generate(
        scripted(call("browser_scroll", {"direction": "up"}), ASK), ASK, "required"
    )
    model = passes.tiny("LFM2 (convolutions)", len(TOKENIZER))
    counts = {
        name: [passes.count(model, MASK, Request("one", ASK, TOOLS), turn, budget)]
        for name, budget in (("drafts", math.inf), ("none", -math.inf))
    }
    (drafted,), (plain,) = counts.values()
    assert drafted.passes < plain.passes < plain.fed <= len(turn.ids)
    assert f"| drafts | {drafted.passes} | 1.00× |" in passes.table(counts)


def test_the_splits_share_no_request(tmp_path):
    function = {"name": "f", "parameters": {"type": "dict", "properties": {}}}
    with ZipFile(tmp_path / "bfcl.whl", "w") as wheel:
        for category in CATEGORIES:
            entries = (
                {"id": f"{category}_{n}", "question": [ASK], "function": [function]}
                for n in range(6)
            )
            text = "\n".join(map(json.dumps, entries))
            wheel.writestr(f"bfcl_eval/data/BFCL_v4_{category}.json", text)
    tune, test = ({r.id for r in draw(tmp_path / "bfcl.whl", s, 99)} for s in ("tune", "test"))
    assert len(tune) == len(test) == 9 and not tune & test
