"""The tests of caching on a local model, with GGUF models in place of transformers'."""

from functools import partial

import pytest

from tests.decoding import test_engine, test_local, test_session, test_splice, test_system_text
from tests.decoding.models import KINDS
from tests.llamacpp import models

WINDOW = 8192


@pytest.fixture(autouse=True)
def on_llama_cpp(monkeypatch):
    def build(kind="full", num_hidden_layers=2):
        kind = {("full", 1): "one_layer", ("gpt2", 2): "learned"}.get(
            (kind, num_hidden_layers), kind
        )
        return models.build(kind, window=WINDOW)

    def with_store(model, cache_bytes=2**30):
        make, arguments = model.__reduce__()
        return make(*arguments, cache_bytes=cache_bytes)

    stand_ins = {
        "build": build,
        "shared": partial(models.shared, window=WINDOW),
        "watching": models.watching,
        "Local": with_store,
    }
    for module in (test_engine, test_local, test_session, test_splice, test_system_text):
        for name in stand_ins.keys() & vars(module).keys():
            monkeypatch.setattr(module, name, stand_ins[name])
    monkeypatch.setattr(pytest, "approx", partial(_approx, pytest.approx))


def _approx(approx, expected, **_):
    return approx(expected, abs=models.ROUNDING)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "check",
    [
        test_session.test_the_same_prompt_twice_gives_the_same_turn,
        test_session.test_forks_reuse_the_cache_and_leave_each_other_alone,
        test_session.test_forks_of_what_is_not_computed_yet_compute_it_once,
        test_local.test_a_second_call_computes_only_what_is_new_and_gives_the_same_turn,
        test_local.test_conversations_share_their_system_prompt,
        test_system_text.test_a_deeper_model_is_exact_for_each_first_list,
    ],
)
def test_with_each_kind_of_cache(check, kind):
    check(kind)


@pytest.mark.parametrize("template", [None, test_system_text.TOOLS_FIRST], ids=["before", "after"])
def test_a_long_system_prompt_beside_the_tools(template):
    test_system_text.test_one_layer_gives_the_fresh_logits_after_any_changes(template)


def test_a_temperature_alone_samples():
    test_engine.test_a_temperature_alone_samples(test_engine.by_generate)


@pytest.mark.parametrize("kind", KINDS)
def test_a_compaction(kind, tmp_path):
    test_session.test_a_rewritten_history_is_computed_from_the_last_mark_at_most(kind, tmp_path)


@pytest.mark.parametrize(
    "check",
    [
        test_session.test_a_stream_that_is_dropped_leaves_the_cache_right,
        test_local.test_a_batch_and_its_copies_take_their_shared_start_from_the_store,
        test_local.test_a_salt_separates_tenants,
        test_local.test_a_conversation_takes_only_exact_prefixes_from_another,
        test_local.test_without_focus_the_same_ids_never_get_a_spliced_history,
        test_engine.test_generate_on_a_local_splices_as_a_conversation_does,
        test_splice.test_the_request_is_read_again_in_its_place,
        test_splice.test_a_long_message_is_read_again_only_at_its_ends,
    ],
)
def test_with_full_attention(check):
    check()


@pytest.mark.parametrize(
    ("kind", "layers", "splices"),
    [
        ("full", 1, True),
        ("sliding", 2, False),
        ("hybrid", 2, False),
        ("gpt2", 2, False),
    ],
)
def test_focus(kind, layers, splices, tmp_path):
    check = test_splice.test_any_run_of_changes_forks_and_compactions_gives_the_fresh_logits
    check(kind, layers, splices, store=True, tmp_path=tmp_path)
