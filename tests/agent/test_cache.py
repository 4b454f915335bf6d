"""The one KV cache: what it saves, and that it never changes what the model says."""

import pytest
from transformers import MistralConfig, MistralForCausalLM

from masking import Choice, Conversation, MaskingError, Workspace
from tests import support
from tests.agent.support import (
    CLOSE,
    OPEN,
    RUN,
    SCROLL,
    act,
    assert_step_is_fresh,
    count_inputs,
    following,
    mask_for,
    next_prompt,
    plain_mask,
    scripted,
    snapshot,
)
from tests.drive import hurried
from tests.support import lines_run, tiny_model

PAGE = "The quick brown fox jumps over the lazy dog. " * 8


def random_model(kind):
    """A sliding window can't be cropped, so it takes the other path through the cache."""
    model = tiny_model(support.tokenizer("bytes"))
    if kind == "sliding":
        settings = model.config.to_dict() | {"sliding_window": 64, "model_type": "mistral"}
        model = MistralForCausalLM(MistralConfig(**settings)).eval()
    return hurried(model, support.tokenizer("bytes"), boost=3.0)


@pytest.fixture(params=["full", "sliding"])
def model(request):
    return random_model(request.param)


def worked(model, folder=None, steps=3):
    mask = mask_for(folder) if folder else plain_mask()
    conversation = Conversation(model, mask, system="Be brief.", workspace=folder)
    conversation.add_user("Go.")
    for n in range(steps):
        act(conversation, f"{n} {PAGE}", Choice.specified("browser_scroll", max_calls=1))
    return conversation


def test_fifty_steps_with_a_new_choice_at_each_compute_each_token_once():
    model = following(OPEN, SCROLL, RUN, CLOSE, "Still at work.")
    conversation, fed = Conversation(model, plain_mask()), count_inputs(model)
    conversation.add_user("Go.")
    for n in range(50):
        wanted = ("browser_open", "browser_s*", "shell_*", "browser_*", "*")[n % 5]
        mode = Choice.auto if n % 5 == 4 or n % 2 else Choice.specified
        assert not act(conversation, f"result {n}", mode(wanted, max_calls=n + 1)).rejected
    assert 0.95 < sum(fed) / len(conversation.ids) <= 1.3
    assert conversation.stats.hit_rate > 0.95


def test_a_model_that_defies_every_guess_also_computes_each_token_once(model):
    fed = count_inputs(model)
    conversation = worked(model, steps=0)
    for n in range(50):
        choice = Choice.specified("browser_*" if n % 2 else "shell_*", max_calls=1 + n)
        act(conversation, "ok", choice, max_new_tokens=20)
    assert sum(fed) / len(conversation.ids) <= 1.3


def test_our_work_per_step_has_not_grown_after_500_steps():
    conversation = scripted(CLOSE, policy=Choice.specified("browser_close", max_calls=1))
    act(conversation), act(conversation)
    early = lines_run(act, conversation)
    for _ in range(496):
        act(conversation)
    assert 0 < lines_run(act, conversation) <= early * 1.05
    assert len(conversation.stats.steps) == 500


def test_stats_add_up_and_are_priced():
    conversation = scripted(OPEN, "Done.")
    prompt = len(next_prompt(conversation))
    turn = act(conversation)
    first = conversation.stats.steps[0]
    assert (first.computed, first.reused, first.written) == (prompt, 0, len(turn.ids))
    reply = conversation.step()
    stats = conversation.stats
    second = stats.steps[1]
    assert second.computed + second.reused == len(conversation.ids) - len(reply.ids)
    assert second.reused >= prompt
    assert (stats.computed, stats.reused) == (prompt + second.computed, second.reused)
    assert stats.hit_rate == stats.reused / (stats.reused + stats.computed)
    assert stats.cost() == pytest.approx((stats.reused * 0.3 + stats.computed * 3) / 1e6)
    assert second.cost(cached=0, uncached=0, written=1e6) == len(reply.ids)
    assert scripted("Hi").stats.hit_rate == 0


def test_greedy_output_equals_a_fresh_pass_also_after_fork_load_and_compact(model, tmp_path):
    conversation, mask = worked(model, tmp_path), mask_for(tmp_path)
    conversation.mark("midway")
    assert_step_is_fresh(conversation, model, mask)
    for at in (None, "midway", "system"):
        fork = conversation.fork(at)
        fork.add_user("Something else.")
        assert_step_is_fresh(fork, model, mask)
    assert_step_is_fresh(conversation, model, mask)
    conversation.save(tmp_path / "run.json")
    assert_step_is_fresh(Conversation.load(tmp_path / "run.json", model, mask), model, mask)
    assert conversation.compact().swapped == 3
    assert_step_is_fresh(conversation, model, mask, Choice.specified("shell_*"), tokens=14)
    assert_step_is_fresh(conversation.fork("midway"), model, mask)


@pytest.mark.parametrize("at", [None, "midway", "system"])
def test_a_fork_computes_only_what_is_new(model, at):
    conversation = worked(model, steps=1)
    conversation.mark("midway")
    midway = conversation.ids
    conversation.step("none", max_new_tokens=5)
    before, fed = snapshot(conversation), count_inputs(model)
    fork = conversation.fork(at)
    shared = fork.ids
    opening = Conversation(model, plain_mask(), system="Be brief.").ids
    assert shared == {None: before[0], "midway": midway, "system": opening}[at]
    fork.add_user("Again.")
    fork.step("none", max_new_tokens=1)
    assert sum(fed) <= len(fork.ids) - len(shared) + 2
    assert len(fork.stats.steps) == 1 and fork.stats.reused >= len(shared) - 2
    assert snapshot(conversation) == before
    assert (fork.key == conversation.key) == (at != "system")


def test_forks_of_a_conversation_that_never_stepped_compute_the_system_prompt_once(model):
    base, fed = Conversation(model, plain_mask(), system="Be brief."), count_inputs(model)
    for _ in range(3):
        fork = base.fork()
        fork.add_user("Hi")
        fork.step("none", max_new_tokens=1)
    assert sum(fed) < len(base.ids) * 1.2


def test_a_fork_owes_the_same_results_and_gets_its_own():
    conversation = scripted(OPEN)
    (made,) = conversation.step().calls
    fork = conversation.fork()
    fork.observe(made, "theirs")
    assert conversation.pending == [made]
    conversation.observe(made, "ours")
    assert [c.messages[-1]["content"] for c in (fork, conversation)] == ["theirs", "ours"]


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("passes", [0, 2])
def test_an_interrupt_between_two_layers_leaves_ids_and_cache_as_they_were(model, error, passes):
    conversation, twin = worked(model, steps=1), worked(model, steps=1)
    before, left = snapshot(conversation), iter(range(passes))

    def interrupt(*_):
        if next(left, None) is None:
            raise error

    hook = model.model.layers[1].register_forward_pre_hook(interrupt)
    with pytest.raises(error):
        conversation.step("none", max_new_tokens=8)
    hook.remove()
    assert snapshot(conversation) == before
    assert assert_step_is_fresh(conversation, model, plain_mask()) == twin.step(
        "none", max_new_tokens=8
    )
    assert conversation.stats.computed <= twin.stats.computed


def test_a_full_window_is_an_error_and_compact_is_the_way_out(tmp_path):
    conversation = scripted(SCROLL, workspace=tmp_path, window=3400)
    with pytest.raises(MaskingError, match=r"window is full.*compact\(\)"):
        for _ in range(20):
            before = snapshot(conversation)
            act(conversation, PAGE)
    assert snapshot(conversation) == before
    conversation.compact()
    assert act(conversation).calls


def test_a_turn_that_the_window_cuts_off_is_not_kept():
    conversation = scripted("word " * 100, window=len(scripted("").ids) + 60)
    before = snapshot(conversation)
    with pytest.raises(MaskingError, match="window is full"):
        conversation.step()
    assert snapshot(conversation) == before
    assert conversation.step(max_new_tokens=5).finish == "length"


@pytest.mark.parametrize("length", [10_000, 50_000_000])
def test_text_that_could_never_be_taken_out_again_is_refused(length):
    model = tiny_model(support.tokenizer("bytes"), max_position_embeddings=2000)
    conversation = Conversation(model, plain_mask())
    with pytest.raises(MaskingError, match="window is too full"):
        conversation.add_user("x" * length)
    conversation.add_user("Go.")
    (made,) = conversation.step(Choice.specified("browser_close", max_calls=1)).calls
    with pytest.raises(MaskingError, match="window is too full"):
        conversation.observe(made, "x" * length)
    conversation.observe(made, "short")
    assert conversation.room == 2000 - len(conversation.ids)
    assert_step_is_fresh(conversation, model, plain_mask())


def test_a_result_that_overflows_the_window_can_be_compacted_at_once(tmp_path):
    conversation = scripted(SCROLL, workspace=Workspace(tmp_path, limit=10_000), window=3400)
    act(conversation, "x" * 5000)
    assert conversation.room == 0
    assert conversation.compact().swapped == 1
    assert act(conversation).calls


def test_errors_are_compacted_only_when_nothing_else_makes_room(tmp_path):
    conversation = scripted(SCROLL, workspace=tmp_path, window=5000)
    act(conversation, OSError("short " * 40))
    assert conversation.compact(keep=0) is None
    act(conversation, OSError("x" * 3900))
    assert conversation.room == 0 and conversation.compact().swapped == 2
    last = conversation.messages[-1]
    assert last["is_error"] and last["content"].startswith("Error: [Moved to results/")
    assert conversation.workspace.file_search("OSError: xx") != "No matches."
    assert act(conversation).calls


def test_a_recital_that_would_fill_the_window_is_left_out(tmp_path):
    conversation = scripted(SCROLL, workspace=Workspace(tmp_path, recite_every=1), window=3400)
    conversation.workspace.file_write("todo.md", "x" * 3900)
    assert act(conversation).calls and act(conversation).calls
    assert "todo.md" not in str(conversation.messages)
