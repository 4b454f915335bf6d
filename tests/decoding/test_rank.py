import pytest
import torch

from masking import Choice, MaskingError, ToolMask
from tests.decoding.models import (
    KINDS,
    MASK,
    TOKENIZER,
    build,
    encode,
    fed,
    header,
    plain,
    probabilities,
    watching,
    words,
)
from tests.support import ASK, DEVICES, TOOLS, tool

NAMES = ["a", "ab", "a_b_c", "browser_open", "browser_open_tab", "browser_close", "café", "shell"]


def brute_force(model, mask, tok, names):
    """One cold pass for each name, as the tokenizer writes it in a call."""
    prompt, scores = header(ASK, mask), []
    for name in names:
        start = f'<tool_call>\n{{"name": "{name}"'
        ids = encode(f'{start}, "arguments": {{}}}}', tok)
        while tok.decode(ids[:-1]).startswith(start):
            ids.pop()
        rows = probabilities(model, prompt, ids)
        scores.append(rows[range(len(ids)), ids].log().sum())
    return dict(zip(names, torch.stack(scores).softmax(0).tolist(), strict=True))


def check(model, mask, tok, choice, names):
    with watching(model) as passes:
        ranked = mask.rank(model, ASK, choice)
    assert dict(ranked) == pytest.approx(brute_force(model, mask, tok, names), rel=2e-3)
    assert [p for _, p in ranked] == sorted(dict(ranked).values(), reverse=True)
    assert fed(passes) - len(header(ASK, mask)) < sum(len(name) + 20 for name in names)
    return len(passes)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_rank_equals_brute_force_from_one_prefill(kind, device):
    mask = ToolMask(TOKENIZER, [tool(name) for name in NAMES])
    passes = check(build(kind).to(device), mask, TOKENIZER, "required", NAMES)
    assert passes == 2 if kind == "full" else passes <= 1 + len(NAMES)


def test_rank_equals_brute_force_for_each_kind_of_tokenizer(tokenizer):
    mask = ToolMask(tokenizer, [tool(name) for name in NAMES[3:]])
    check(build(tok=tokenizer), mask, tokenizer, Choice.auto("browser_*"), NAMES[3:6])


def test_a_large_trie_is_scored_in_several_passes():
    names = [words(n // 2, 40) + words(n, 50) for n in range(8)]
    mask = ToolMask(TOKENIZER, [tool(name) for name in names])
    model = build(initializer_range=0.1)
    model.set_attn_implementation("eager")
    assert check(model, mask, TOKENIZER, "required", names) > 3


def test_one_tool_is_certain_and_none_is_an_error():
    assert MASK.rank(build(), ASK, Choice.specified("shell_run")) == [("shell_run", 1.0)]
    with pytest.raises(MaskingError, match="allows no tool"):
        MASK.rank(build(), ASK, "none")


@pytest.mark.parametrize("kind", ["mamba1", "mamba1_hybrid"])
def test_a_scan_that_restarts_on_several_tokens_is_fed_one_at_a_time(kind):
    model = build(kind)
    check(model, MASK, TOKENIZER, "required", [one["function"]["name"] for one in TOOLS])
    batch, options = [ASK, ASK * 2], {"max_new_tokens": 25}
    assert MASK.generate(model, batch, "required", **options) == plain(
        model, batch, "required", **options
    )
