"""The examples and the cache benchmark, with scripted models."""

import asyncio
import json
import sys
from pathlib import Path

from benchmarks.cache import measure
from benchmarks.cache.__main__ import main
from benchmarks.cache.scripted import Script
from benchmarks.cache.workload import make_restless_steps, make_steps
from examples import granite_agent, mcp_agent
from tests import support
from tests.agent.support import plain_mask, results
from tests.support import call, tiny_model


def following(kind, *turns):
    model = tiny_model(support.tokenizer(kind))
    Script(model, plain_mask(kind), turns)
    return model


def test_the_mcp_example_drives_a_real_server_over_stdio():
    turns = (
        call("mcp_count", {"item": "bolt"}),
        call("mcp_count", {"item": "bolts"}) + "\n" + call("mcp_label", {"item": "bolts"}),
        "There are 412.",
    )
    server = [sys.executable, str(Path(mcp_agent.__file__).with_name("stock_server.py"))]
    work = mcp_agent.work(following("bytes", *turns), support.tokenizer("bytes"), "Count.", server)
    failure, count, label = results(asyncio.run(work))
    assert failure.startswith("Error: ") and "There is no 'bolt'" in failure
    assert (count, label) == ("412 bolts are in stock.", "[image: image/x-portable-bitmap]")


def test_the_granite_example_recovers_and_finds_its_answer_in_a_file(tmp_path, capsys):
    page = {"url": "https://shop.example/terms"}
    turns = (
        call("web_open", page),
        call("archive_open", page),
        call("file_search", {"text": "refund"}),
    )
    model = following("granite", *turns, "In 14 days.")
    failure, stored, found = results(granite_agent.work(model, support.GRANITE, str(tmp_path)))
    assert "ConnectionError" in failure and "14 days" not in stored and "14 days" in found
    assert "ended   final" in capsys.readouterr().out


def test_the_benchmark_counts_what_each_arm_computes(tmp_path):
    main(["tokens", "--steps", "4", "--out", str(tmp_path)])
    arms = json.loads((tmp_path / "tokens.json").read_text())["arms"]
    assert arms["mask"]["computed"] < arms["mask"]["context"]
    assert arms["mask"]["hit_rate"] > arms["remove"]["hit_rate"] > arms["timestamp"]["hit_rate"]
    assert all(arm["computed"] <= arm["fed"] for arm in arms.values())
    assert (tmp_path / "cache.png").stat().st_size


def test_with_a_new_list_at_each_step_focus_has_removings_prompts_and_computes_less(granite):
    result = measure.tokens(granite, make_restless_steps(4), ("focus", "remove"))
    focus, remove = (arm["steps"] for arm in result["arms"].values())
    assert result["subset_changes"] == 3
    assert [sum(step[:2]) for step in focus] == [sum(step[:2]) for step in remove]
    assert focus[-1][0] < remove[-1][0]


def test_the_benchmark_times_every_step(granite):
    seconds = measure.latency(tiny_model(granite), granite, make_steps(2))["seconds"]
    assert [len(times) for times in seconds.values()] == [2, 2, 2, 2]
    assert len(measure.overhead(granite, make_steps(10))["ms"]) == 10
