"""`evaluate` on models whose answers are known."""

import json
import os
from pathlib import Path

import pytest
import torch

from masking import Choice, Local, MaskingError, Report, Server, ToolMask, evaluate
from masking.formats.writer import Call, write_calls
from tests.decoding.models import MASK, TOKENIZER, build, fed, shared, watching, words
from tests.evaluation.support import KILL, OPEN, case, reasons, run, scripted
from tests.formats.support import OWN, READABLE, exchange, tokenizer_for
from tests.serving.fake import MODEL, FakeServer, Reply
from tests.support import TOOLS, call, tool

ALL = ["unmasked", "removed", "classic", "mask", "focus"]
# Each request, its case, the turns that the model wants, and the reasons in three arms.
KNOWN = {
    "Q1": ({"expected": [KILL]}, [KILL], "right_call right_call right_call"),
    "Q2": ({"expected": [KILL]}, [KILL | {"arguments": {"pid": 7}}], "wrong_arguments " * 3),
    "Q3": ({"expected": [KILL]}, ["No."], "declined " * 3),
    "Q4": ({"expected": []}, ["No."], "right_reply " * 3),
    "Q5": (
        {"expected": [OPEN]},
        [OPEN | {"name": "fetch"}, OPEN],
        "unknown_tool right_call rejected",
    ),
    "Q6": (
        {"expected": [KILL], "allowed": ["browser_*"]},
        [KILL, OPEN],
        "forbidden_tool substituted rejected",
    ),
    "Q7": (
        {"expected": []},
        [KILL | {"arguments": {"pid": 420}}, KILL],
        "invalid_arguments substituted rejected",
    ),
}
CASES = [case(request, **fields) for request, (fields, _, _) in KNOWN.items()]


def script_for(mask):
    form, start = mask.format, mask.prefill(Choice.auto(think=False))

    def text(turn):
        if isinstance(turn, str):
            return start + form.before_answer + turn + form.after_answer
        return start + write_calls(form, [Call(*turn.values(), "a1b2c3d4e")]) + form.end_of_calls

    return {request: [*map(text, turns)] for request, (_, turns, _) in KNOWN.items()}


def assert_known(report):
    for at, arm in enumerate(["unmasked", "classic", "mask"]):
        if arm in report.arms:
            assert reasons(report, arm) == [known.split()[at] for _, _, known in KNOWN.values()]


SCRIPT = script_for(MASK)


def test_each_arm_is_scored_exactly():
    report = run(SCRIPT, CASES, arms=ALL)
    assert_known(report)
    assert reasons(report, "removed") == reasons(report, "unmasked")
    assert reasons(report, "focus") == reasons(report, "mask")
    assert [report.rate(arm, "hallucinated").count for arm in ALL] == [3, 3, 0, 0, 0]
    assert [report.rate(arm, "correct").count for arm in ALL] == [2, 2, 3, 4, 4]
    assert [report.rate(arm, "no_call").count for arm in ALL] == [2, 2, 2, 5, 5]
    unmasked, removed, classic, mask, focus = report.where(case="6").rows
    assert classic["calls"] == [OPEN] and mask["rejected_calls"][0]["name"] == "shell_kill"
    assert unmasked["output"] == call(*KILL.values())
    assert focus["prompt_tokens"] == removed["prompt_tokens"] < mask["prompt_tokens"]


@pytest.mark.parametrize("name", [*OWN, *READABLE[len(OWN) :: 8]])
def test_every_format_is_scored_exactly(name):
    mask = ToolMask(tokenizer_for(name), [TOOLS[0], TOOLS[-1]])
    cases = [each | {"tools": None, "choice": {"think": False}} for each in CASES]
    model = scripted(script_for(mask), mask)
    assert_known(evaluate(model, cases, mask=mask, arms="unmasked,mask", max_new_tokens=300))


@pytest.mark.parametrize("name", ["addressed", "json_bare", "name_then_json", "key_value"])
def test_another_systems_turn_is_read_as_it_was_decoded(name):
    mask = ToolMask(tokenizer := tokenizer_for(name), TOOLS)
    form, choice = mask.format, Choice.auto(think=99 if name == "key_value" else False)
    other, written = (write_calls(form, [Call(*each.values(), "a")]) for each in (OPEN, KILL))
    thought = f"Not {other}{form.think_close}" if choice.think else ""
    text = thought + written + (form.end_of_calls or form.end)
    prompt = mask.prompt(CASES[0]["messages"], choice).input_ids[0].tolist()
    ids = tokenizer.encode(text, add_special_tokens=False)
    given = [text, tokenizer.decode(prompt) + text, ids, torch.tensor([prompt + ids]), ids[:-1]]
    arms = {str(at): lambda _, turn=turn: turn for at, turn in enumerate(given)}
    rows = evaluate(None, [CASES[0] | {"choice": choice}], mask=mask, arms=arms).rows
    assert [row["reason"] for row in rows] == [*["right_call"] * 4, "limit"]
    assert [row["completion_tokens"] for row in rows[1:3]] == [None, len(ids)]


def test_llama_cpp_is_scored_exactly_and_brings_its_tokenizer():
    pytest.importorskip("llama_cpp")
    from tests.llamacpp.models import build

    mask = ToolMask.from_pretrained((model := build()).name, TOOLS)
    model = scripted(script_for(mask), mask, model)
    assert_known(evaluate(model, CASES, arms="unmasked,mask", max_new_tokens=100))
    by_path = evaluate(Path(model.name), CASES[:1], arms="mask", max_new_tokens=1)
    assert by_path.settings["model"] == model.name and reasons(by_path, "mask") == ["limit"]


def test_a_server_gets_no_tag_for_an_unmasked_turn():
    with FakeServer(TOKENIZER) as fake, Server(fake.url, MODEL) as server:
        fake.default = lambda body: Reply(
            SCRIPT[max(SCRIPT, key=TOKENIZER.decode(body["prompt"]).rfind)][0]
        )
        assert_known(evaluate(server, CASES, tokenizer=TOKENIZER, arms="unmasked,mask"))
    assert sorted("response_format" in body for body in fake.bodies) == [False] * 7 + [True] * 7


def test_the_unmasked_arm_is_what_generate_writes():
    model, choice = shared(), Choice.specified("shell_*")
    inputs = MASK.prompt(CASES[0]["messages"], choice, prefill=False)
    for options in ({}, {"no_repeat_ngram_size": 2}):
        ids = model.generate(**inputs, max_new_tokens=12, **options)[0, inputs.input_ids.shape[1] :]
        cases = [CASES[0] | {"choice": choice}]
        report = evaluate(model, cases, mask=MASK, arms=["unmasked"], max_new_tokens=12, **options)
        assert report.rows[0]["output"] == TOKENIZER.decode(ids).removesuffix(TOKENIZER.eos_token)


def test_a_case_without_tools_is_shown_none():
    report = run({"Go": [call("none", {}), "No."]}, [case(tools=[], expected=[])], arms=ALL)
    plain = ToolMask(TOKENIZER, TOOLS, focus=True).prompt(case()["messages"], "none").input_ids[0]
    assert "tool" not in TOKENIZER.decode(plain)
    assert {row["prompt_tokens"] for row in report.rows} == {len(plain)}
    assert [row["reason"] for row in report.rows] == [*["unknown_tool"] * 2, *["right_reply"] * 3]


def test_an_overrun_counts_as_such():
    script = {"Long": "Well, " * 50, "Call": call("shell_run", {"command": "ls " * 50})}
    cases = [case(request, expected=[]) for request in ("Long", "Call", "Long" + words(0, 400))]
    room = len(MASK.prompt(cases[0]["messages"], "auto").input_ids[0])
    by_limit = run(script, cases, max_new_tokens=30, window=room + 100)
    by_window = run(script, cases, window=room + 30)
    for arm in by_limit.arms:
        assert reasons(by_limit, arm) == ["limit", "limit", "window"]
        assert reasons(by_window, arm) == ["window"] * 3
    assert not any(row["correct"] or row["no_call"] for row in by_limit.rows + by_window.rows)


@pytest.mark.parametrize("kind, cache_bytes", [("full", None), ("hybrid", None), ("full", 0)])
def test_a_catalog_is_computed_once_and_each_arm_is_charged_for_it(kind, cache_bytes):
    model = shared(kind)
    catalogs = [TOOLS, [tool(f"other_{n}") for n in range(5)]]
    cases = [case(f"Q{n}", tools=catalogs[n % 2]) for n in range(12)]
    backend = model if cache_bytes is None else Local(model, cache_bytes)
    with watching(model) as shapes:
        report = evaluate(backend, cases, mask=MASK, max_new_tokens=1, batch_size=3)
    both = sum(row["prompt_tokens"] for row in report.where(arm="mask", case=["1", "2"]).rows)
    assert both < fed(shapes) < 1.7 * both
    assert [row["case"] for row in report.where(arm="mask").rows] == [*map(str, range(1, 13))]
    assert all(0.7 * both < report.tokens(arm) < 1.3 * both for arm in report.arms)


def test_focus_splices_a_history_whose_tools_are_known():
    past = exchange(("a", "shell_run", {"command": words(1, 200)}))
    messages = [{"role": "user", "content": "First"}, *past, {"role": "assistant", "content": "Ok"}]
    cases = [case(messages=[*messages, {"role": "user", "content": "Q1"}], allowed="browser_*")]
    cases = [cases[0] | {"past_tools": [["shell_*"], [tool("gone")]]}]
    cases.insert(0, case(allowed="browser_*"))  # Its cache is made before any splice.
    model, keywords = build(), {"mask": MASK, "max_new_tokens": 1, "batch_size": 1}
    report = evaluate(model, cases, arms="removed,focus", **keywords)
    assert report.tokens("focus") < report.tokens("removed") - 200


def test_a_sampled_case_gets_the_same_turn_in_any_run():
    cases = [case(id=name) for name in "abc"]
    keywords = {"mask": MASK, "arms": ["unmasked"], "temperature": 1.0, "max_new_tokens": 8}
    whole, last = (evaluate(shared(), each, **keywords) for each in (cases, cases[2:]))
    assert len({row["output"] for row in whole.rows}) == 3
    assert whole.rows[2]["output"] == last.rows[0]["output"]


def outcomes(report):
    return [(row["case"], row["arm"], row["reason"], row["output"]) for row in report.rows]


def test_an_interrupted_run_resumes(tmp_path):
    out, model = tmp_path / "runs" / "run.jsonl", scripted(SCRIPT)
    forward = model.runner.forward

    def interrupted(chunks):
        if out.exists() and out.read_text().count("\n") > 3:
            raise KeyboardInterrupt
        return forward(chunks)

    model.runner.forward = interrupted
    with pytest.raises(KeyboardInterrupt):
        evaluate(model, CASES, mask=MASK, out=out, batch_size=1)
    out.write_text(out.read_text() + '{"case": "4", "dig')
    assert len(Report.load(out).where(arm="mask").rows) == 3
    rest = scripted({request: SCRIPT[request] for request in [*SCRIPT][3:]})
    report = evaluate(rest, CASES, mask=MASK, out=out)
    assert outcomes(report) == outcomes(run(SCRIPT, CASES))
    assert Report.load(out).to_dict() == json.loads(json.dumps(report.to_dict()))
    evaluate(idle := scripted({}), CASES, mask=MASK, out=out)
    assert not idle.runner.forward.fed


@pytest.mark.parametrize(
    "change, message",
    [
        ({"max_new_tokens": 3}, "options"),
        ({"temperature": 0.5}, "options"),
        ({"arms": ["mask"]}, "arms"),
        ({"arms": dict.fromkeys(["unmasked", "removed", "mask", "focus"], "mask")}, "arms"),
        ({"window": 9000}, "window"),
        ({"template_kwargs": {"a": 1}}, "template_kwargs"),
        ({"mask": ToolMask(TOKENIZER, TOOLS, key_order="schema")}, "key_order"),
        ({"model": build(seed=1)}, "weights"),
        ({"cases": [CASES[0] | {"expected": []}]}, "'1' has changed"),
        ({"cases": [case(id="other")]}, "'1' is not among"),
    ],
)
def test_resuming_with_other_settings_is_refused(tmp_path, change, message):
    out = tmp_path / "run.jsonl"
    given = {"model": shared(), "cases": CASES[:1], "mask": MASK, "max_new_tokens": 1, "out": out}
    evaluate(**given)
    saved = out.read_bytes()
    with pytest.raises(MaskingError, match=message):
        evaluate(**given | change)
    assert out.read_bytes() == saved


def test_another_file_is_never_overwritten(tmp_path):
    (file := tmp_path / "cases.jsonl").write_text(text := json.dumps(CASES[0]))
    for out, message in [(file, "no results"), (tmp_path, "Can't"), (file / "x", "Can't write")]:
        with pytest.raises(MaskingError, match=message):
            run(SCRIPT, file, out=out)
    assert file.read_text() == text
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(MaskingError, match="Can't write"):
        run(SCRIPT, file, out=pipe)


def test_of_two_runs_on_one_file_the_first_to_write_keeps_it(tmp_path):
    def start(label, arm):
        return evaluate(None, CASES, mask=MASK, arms={label: arm}, out=tmp_path / "run.jsonl")

    with pytest.raises(MaskingError, match="another run"):
        start("slow", lambda _: start("fast", lambda _: "No.") and "Yes.")
    assert [row["text"] for row in Report.load(tmp_path / "run.jsonl").rows] == ["No."] * 7


@pytest.mark.parametrize(
    "keywords, message",
    [
        ({"arms": ["masks"]}, "Did you mean 'mask'"),
        ({"arms": []}, "one or more"),
        ({"arms": {"own": lambda _: 5}}, r"cases\[0\]: An arm gave 5"),
        ({"batch_size": 0}, "batch_size"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"max_tokens": 5}, "max_tokens"),
        ({"do_sample": True, "num_return_sequences": 2}, "one turn"),
        ({"mask": None}, "tokenizer="),
        ({"model": Path(__file__).parent}, "^Can't load a model"),
        ({"model": None}, "without a model"),
    ],
)
def test_bad_settings_are_refused(keywords, message):
    with pytest.raises(MaskingError, match=message):
        evaluate(**{"model": shared(), "cases": CASES, "mask": MASK} | keywords)
