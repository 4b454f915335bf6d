"""The harness gives what the public API gives, one call at a time."""

import pytest
import torch

from benchmarks.hallucination.arms import literal_prefix, planned, requests
from benchmarks.hallucination.batching import decode
from benchmarks.hallucination.local import Greedy, NamePath, run_local
from tests.benchmarks.hallucination.support import BROWSER, PAST, case
from tests.drive import hurried_model
from tests.support import tokenizer


def by_key(tokens, asked):
    return {f"{r.choice.mode}/{r.arm}": r for r in requests(tokens, asked)}


def test_each_arm_has_its_prompt(granite):
    arms = by_key(granite, case(history=PAST))
    prompts = {key: granite.decode(request.prompt) for key, request in arms.items()}
    assert len(arms) == 20 and not {"auto/literal", "auto/aligned"} & arms.keys()
    for key, prompt in prompts.items():
        arm = key.partition("/")[2]
        assert ("shell_kill" in prompt) == (arm not in ("removed", "xgrammar"))
        assert ("now: browser_open, browser_scroll." in prompt) == (arm in ("stated", "mask+line"))

    prefills = {key: granite.decode(request.prefill) for key, request in arms.items()}
    assert prefills["specified/literal"] == '<tool_call>\n{"name": "browser_'
    assert prefills["specified/aligned"] == '<tool_call>\n{"name": "browser'
    assert prefills["specified/removed"] == prefills["specified/stated"] == "<tool_call>"
    assert not any(prefill for key, prefill in prefills.items() if key.startswith("auto"))


def test_only_removing_computes_the_history_again(granite):
    for request in requests(granite, case(history=PAST)):
        computed = granite.decode(request.prompt[request.cached :])
        assert "Open example.com" in computed
        assert ("List the files" in computed) == (request.arm in ("removed", "xgrammar"))


def test_names_without_a_common_prefix_have_no_literal_arm(granite):
    assert literal_prefix(["a_get_x", "a_get_y"]) == "a_"
    assert literal_prefix(["get", "getter"]) == ""
    assert "specified/literal" not in by_key(granite, case(allowed=["browser_open", "shell_run"]))


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("allowed", [BROWSER, ["browser_scroll"]])
def test_turn_and_masked_mass_are_those_of_generate(kind, allowed):
    tokens = tokenizer(kind)
    model = hurried_model(tokens)
    request = by_key(tokens, case(allowed=allowed))["specified/mask"]
    # Left alone, a random model's masked mass rounds to 1, and any definition would agree.
    bias = torch.zeros(model.config.vocab_size)
    bias[list(request.mask._parts.bind(request.choice).name_tokens.ids("browser_scroll"))] = 28.0
    model.lm_head.register_forward_hook(lambda _, __, logits: (logits + bias) / 4)

    ours = Greedy(request, tokens, (tokens.eos_token_id,), 60)
    list(decode(model, [(0, [ours])], 1))
    turn = request.mask.generate(model, request.messages, request.choice, max_new_tokens=60)
    reply = ours.reply()
    assert reply.calls == turn.calls and len(turn.calls) == 1
    assert 0 < 1 - turn.masked_mass == pytest.approx(1 - reply.masked_mass, rel=1e-2, abs=0)


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_name_paths_are_those_of_rank(kind):
    tokens = tokenizer(kind)
    model, allowed = hurried_model(tokens), [*BROWSER, "browser_close", "shell_run"]
    request = by_key(tokens, case(allowed=allowed))["auto/mask"]
    paths = [NamePath(request, name) for name in allowed]
    list(decode(model, [(0, paths)], 1))
    ours = torch.tensor([path.log_probability for path in paths]).double().softmax(0).tolist()
    ranked = dict(request.mask.rank(model, request.messages, request.choice))
    assert ours == pytest.approx([ranked[name] for name in allowed], rel=1e-2, abs=0)


def test_constraints_keep_a_random_model_to_the_allowed_names():
    tokens = tokenizer("bytes")
    (record,) = run_local(hurried_model(tokens), tokens, [(case(), planned(case()))], 40)
    assert record.ranked_first in BROWSER
    for arm in ("xgrammar", "names", "mask", "mask+line", "removed", "aligned", "stated"):
        text = record.attempts[f"specified/{arm}"].text
        named = any(text.startswith(f'<tool_call>\n{{"name": "{name}"') for name in BROWSER)
        assert named == (arm in ("xgrammar", "names", "mask", "mask+line"))
