"""A cache layer that grows in place, against transformers' own."""

import copy
import random

import pytest
import torch
from transformers.cache_utils import DynamicLayer

from masking.backends.transformers.layers import GrowingLayer


def feed(layers, tokens, rows=1):
    keys, values = torch.randn(rows, 2, tokens, 4), torch.randn(rows, 2, tokens, 3)
    for layer in layers:
        layer.update(keys, values)


@pytest.mark.parametrize("seed", range(5))
def test_no_copy_sees_what_another_is_fed(seed):
    dice, pairs = random.Random(seed), [(GrowingLayer(), DynamicLayer())]
    feed(pairs[0], 80)
    for _ in range(120):
        pair = dice.choice(pairs)
        rows, action = len(pair[0].keys), dice.choice(["feed"] * 4 + ["crop", "copy", "reorder"])
        if action == "feed":
            feed(pair, dice.randint(1, 5), rows)
        elif action == "copy":
            pairs = [*pairs[-2:], tuple(map(copy.copy, pair))]
        else:
            order = torch.tensor(dice.choices(range(rows), k=dice.randint(1, 2)))
            for layer in pair:
                layer.crop(-4) if action == "crop" else layer.reorder_cache(order)
        for ours, theirs in pairs:
            assert torch.equal(ours.keys, theirs.keys) and torch.equal(ours.values, theirs.values)


def test_it_stays_in_place_while_it_grows_takes_drafts_back_and_is_copied():
    layer = GrowingLayer()
    feed([layer], 800)
    address, copies = layer.keys.data_ptr(), []
    for _ in range(30):
        feed([layer], 5)
        layer.crop(-2)
        copies.append(copy.copy(layer))
    assert {one.keys.data_ptr() for one in copies} == {address}


def test_it_can_be_fed_outside_the_inference_mode_that_it_began_in():
    layer = GrowingLayer()
    with torch.inference_mode():
        feed([layer], 80)
    feed([layer], 1)
    assert layer.get_seq_length() == 81
