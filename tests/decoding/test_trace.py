import math
from html.parser import HTMLParser

import pytest
import torch

from masking import Choice, ToolMask
from tests.decoding.models import (
    KINDS,
    MASK,
    TOKENIZER,
    ask,
    build,
    header,
    probabilities,
    shared,
    words,
)
from tests.support import ASK, DEVICES, TOOLS, call

CHOICE = Choice.specified("browser_*")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("long", [False, True], ids=["generated", "several passes long"])
def test_a_trace_equals_one_cold_pass(kind, device, long):
    model, prompt = build(kind).to(device), header(ASK)
    if long:
        turn = TOKENIZER.encode(call("browser_open", {"url": words(0, 300)}))
    else:
        turn = MASK.generate(model, ASK, CHOICE, max_new_tokens=30).ids
    positions = MASK.trace(model, prompt + turn, CHOICE)
    raw = probabilities(model, prompt, turn)
    allowed = MASK.allowed(prompt + turn, CHOICE)
    for position, token, row, legal in zip(positions, turn, raw, allowed, strict=True):
        kept, wanted = row[legal].sum().item(), row.argmax().item()
        assert (position.id, position.allowed, position.wanted_id) == (token, legal.sum(), wanted)
        assert position.raw_logprob == pytest.approx(math.log(row[token]), abs=1e-3)
        assert position.masked_logprob == pytest.approx(math.log(row[token] / kept), abs=1e-3)
        assert position.masked_mass == pytest.approx(1 - kept, abs=1e-3)
        assert position.overruled == (not legal[wanted])


def test_padding_on_either_side_is_left_out():
    prompt = header(ask("Hi"))
    ids = [*prompt, *TOKENIZER.encode("Hello"), TOKENIZER.eos_token_id]
    pad = [TOKENIZER.pad_token_id] * 5
    padded = MASK.trace(shared(), torch.tensor(pad + ids + pad), "auto")
    assert padded == MASK.trace(shared(), ids, "auto")
    assert "".join(position.token for position in padded) == "Hello<|im_end|>"
    assert not MASK.trace(shared(), prompt, "auto")


def test_unmasked_output_shows_where_it_left_the_grammar():
    ids = header(ASK) + TOKENIZER.encode(call("shell_run", {}))
    banned = [p.token for p in MASK.trace(shared(), ids, CHOICE) if p.masked_logprob == -math.inf]
    assert banned[0] == "shell"


def test_model_text_is_escaped_in_both_displays(granite):
    mask, text = ToolMask(granite, TOOLS), "</td><script>alert(1)</script>\x1b[2J\n"
    ids = header(ASK, mask) + granite.encode(text)
    positions = mask.trace(build(tok=granite), ids, "none")
    tags, cells, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), cells.append
    parser.feed(positions._repr_html_())
    assert tags == {"table", "thead", "tbody", "tr", "th", "td"}
    assert all(repr(position.token) in cells for position in positions)
    lines = str(positions).splitlines()
    assert len(lines) == 1 + len(positions) and all(line.isprintable() for line in lines)
