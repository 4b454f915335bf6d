"""Focus: the prompt is that of removing tools, and the history's cache is kept."""

import json
import pickle
import random

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from masking import Choice, Conversation, Local, MaskingError, Policy, Server, ToolMask, Workspace
from tests import support
from tests.agent.support import count_inputs, results, snapshot
from tests.drive import hurried
from tests.prompt.templates import HISTORY, says
from tests.serving.fake import MODEL, FakeServer
from tests.support import ASK, TOOLS, call, tiny_model, tool

TOKENIZER = support.tokenizer("bytes")
NAMES = [one["function"]["name"] for one in TOOLS]
PAGE = "The quick brown fox jumps over the lazy dog. " * 6
SCROLL = Choice.specified("browser_scroll", max_calls=1)
KILL = Choice.specified("shell_kill", max_calls=1)


@pytest.fixture(scope="module")
def mask():
    return ToolMask(TOKENIZER, TOOLS, focus=True)


@pytest.fixture
def model():
    return tiny_model(TOKENIZER)


def removing(*names):
    return ToolMask(TOKENIZER, [one for one in TOOLS if one["function"]["name"] in names])


def opening(*names):
    return Conversation(tiny_model(TOKENIZER), removing(*names)).ids


def started(model, mask, **settings):
    conversation = Conversation(model, mask, **settings)
    conversation.add_user("Go.")
    return conversation


def act(conversation, choice, result=PAGE, **options):
    turn = conversation.step(choice, **options)
    for made in turn.calls:
        conversation.observe(made, result)
    return turn


def error_of_a_step(model, conversation, choice):
    """How far the step's log-probabilities are from those of a fresh pass over the same ids."""
    turn = act(conversation, choice, logprobs=True, max_new_tokens=12)
    spent = conversation.stats.steps[-1]
    start = spent.computed + spent.reused
    with torch.no_grad():
        logits = model(torch.tensor([conversation.ids[:start] + turn.ids])).logits[0]
    fresh = logits[start - 1 : -1].log_softmax(-1)[range(len(turn.ids)), turn.ids]
    return (fresh - torch.tensor([one.raw for one in turn.logprobs])).abs().max().item()


def test_a_prompt_is_that_of_a_mask_over_the_allowed_tools_in_the_catalogs_order(mask):
    choice = Choice.specified("shell_kill", "browser_open")
    expected = removing("browser_open", "shell_kill").prompt(HISTORY, choice, prefill=False)
    for one in mask, pickle.loads(pickle.dumps(mask)):
        assert one.prompt(HISTORY, choice, prefill=False).input_ids.equal(expected.input_ids)
    assert "browser" not in TOKENIZER.decode(mask.prompt(ASK, "none").input_ids[0])


def test_generate_stream_rank_and_trace_see_what_removing_shows(mask, model):
    choice, plain = Choice.specified("shell_*", max_calls=1), removing("shell_run", "shell_kill")
    turn = plain.generate(model, ASK, choice, max_new_tokens=9)
    assert list(mask.stream(model, ASK, choice, max_new_tokens=9))[-1].ids == turn.ids
    assert mask.generate(model, [ASK, ASK], [KILL, choice], max_new_tokens=9)[1].ids == turn.ids
    assert mask.rank(model, ASK, choice) == plain.rank(model, ASK, choice)
    ids = mask.prompt(ASK, choice, prefill=False).input_ids[0].tolist() + turn.ids
    assert str(mask.trace(model, ids, choice)) == str(plain.trace(model, ids, choice))


def test_the_parser_still_knows_the_tools_that_are_not_listed(mask):
    ids = mask.prompt(ASK, Choice.auto("shell_*")).input_ids[0].tolist()
    turn = mask.parse(ids + TOKENIZER.encode(call("browser_close", {})), Choice.auto("shell_*"))
    assert [made.reason for made in turn.rejected] == ["forbidden_tool"]


@pytest.mark.parametrize("settings", [{}, {"system": "Be brief."}, {"messages": HISTORY}])
def test_a_conversations_ids_are_those_of_removing_and_none_keeps_the_list(mask, model, settings):
    conversation = started(model, mask, **settings)
    assert "Runs" not in TOKENIZER.decode(conversation.ids)
    for choice, listed in (SCROLL, "browser_scroll"), (KILL, "shell_kill"), ("none", "shell_kill"):
        expected = removing(listed).prompt(conversation.messages, "auto").input_ids[0]
        act(conversation, choice, max_new_tokens=40)
        assert TOKENIZER.decode(conversation.ids).startswith(TOKENIZER.decode(expected))


def test_a_first_step_under_none_lists_no_tool(mask, model):
    conversation = started(model, mask)
    conversation.step("none", max_new_tokens=2)
    prompt = mask.prompt([says("user", "Go.")], "none").input_ids[0].tolist()
    assert conversation.ids[: len(prompt)] == prompt


@pytest.mark.parametrize("seed", range(4))
def test_one_layer_gives_the_fresh_logits_after_any_changes_forks_and_compactions(seed, tmp_path):
    """With one layer, a key depends only on its token and position, so a splice must be exact."""
    rng, workspace = random.Random(seed), Workspace(tmp_path)
    model = tiny_model(TOKENIZER, seed, num_hidden_layers=1)
    masks = [ToolMask(TOKENIZER, [*t, *workspace.tools], focus=True) for t in (TOOLS, TOOLS[::-1])]
    backend = Local(model, cache_bytes=1_000_000) if seed % 2 else model  # It holds a few heads.
    conversations, ways = [started(backend, masks[0], workspace=workspace)], set()
    conversations[0].mark("here")
    for _ in range(14):
        one = rng.choice(conversations[-2:])
        match rng.choice(["step", "abandon", "user", "mark", "fork", "compact", "use", "load"]):
            case "abandon":
                next(one.stream(Choice.specified(rng.choice(NAMES))))
            case "user":
                one.add_user(rng.choice(["Now this.", PAGE * 3]))
            case "mark":
                one.mark("here")
            case "fork":
                conversations.append(one := one.fork(rng.choice([None, "here"])))
            case "compact":
                one.compact(keep=rng.randrange(2))
            case "use":
                one.use(rng.choice(masks))
            case "load":
                one.save(tmp_path / "run.json")
                conversations.append(
                    one := Conversation.load(tmp_path / "run.json", backend, masks[0])
                )
        choices = [SCROLL, KILL, Choice.auto(*rng.sample(NAMES, 3)), Choice.none()]
        assert error_of_a_step(model, one, rng.choice(choices)) < 2e-3
        ways.add(one.stats.steps[-1].focus)
    assert ways == {"exact", "splice"}


def test_a_deeper_model_is_exact_until_its_first_change_of_list_and_stats_say_so(mask, model):
    conversation = started(model, mask)
    errors = [error_of_a_step(model, conversation, c) for c in (SCROLL, SCROLL, "none", KILL)]
    assert max(errors[:3]) < 2e-3 < errors[3]
    assert [step.focus for step in conversation.stats.steps] == [*["exact"] * 3, "splice"]
    assert conversation.stats.focus == "splice" and "focus splice" in repr(conversation.stats)


@pytest.mark.parametrize("given", [False, True], ids=["added", "in a given history"])
def test_a_change_computes_the_head_the_request_and_what_is_new(mask, model, given):
    request = "Find the zebra."
    past = [says("user", PAGE), says("assistant", PAGE)]
    history = [*past, says("user", request), says("assistant", "I will.")]
    conversation = Conversation(model, mask, messages=history if given else past)
    if not given:
        conversation.add_user(request)
    act(conversation, SCROLL), act(conversation, SCROLL, "ok")
    fed = []
    model.get_input_embeddings().register_forward_hook(
        lambda _, a, __: fed.extend(a[0][0].tolist())
    )
    act(conversation, KILL)
    text, spent = TOKENIZER.decode(fed), conversation.stats.steps[-1]
    assert text.count(request) == 1 and "Runs shell_kill" in text and "fox" not in text
    assert spent.computed <= len(fed) <= spent.computed + spent.written + 16


def test_what_a_change_costs_does_not_grow_with_the_history(mask, model):
    conversation = started(model, mask)
    for n in range(12):
        act(conversation, KILL if n % 2 else SCROLL)
    costs = [step.computed for step in conversation.stats.steps]
    assert max(costs[-4:]) <= max(costs[2:6]) + 10 < len(opening("shell_kill"))


def test_a_model_with_learned_positions_stays_exact_with_a_cache_for_each_list(mask):
    torch.manual_seed(0)
    size = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 4096, "initializer_range": 0.5}
    ends = dict.fromkeys(("bos_token_id", "eos_token_id"), TOKENIZER.eos_token_id)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=len(TOKENIZER), **size, **ends)).eval()
    conversation = started(model, mask)
    assert max(error_of_a_step(model, conversation, c) for c in (SCROLL, KILL, SCROLL)) < 2e-3
    assert conversation.stats.focus == "exact"
    assert conversation.stats.steps[2].reused >= conversation.stats.steps[0].computed


def test_a_template_that_lists_the_tools_last_stays_exact_with_a_cache_for_each_list(model):
    listing, loop, rest = support.TEMPLATE_WITH_EMPTY_THINK.partition("{% for m in messages %}")
    history, prompt, end = rest.partition("{% if add_generation_prompt %}")
    mask = ToolMask(TOKENIZER, TOOLS, template=loop + history + listing + prompt + end, focus=True)
    conversation = started(model, mask)
    assert max(error_of_a_step(model, conversation, c) for c in (SCROLL, KILL, SCROLL)) < 2e-3
    assert conversation.stats.focus == "exact"
    assert conversation.stats.steps[2].reused >= conversation.stats.steps[0].computed


def test_a_template_that_leaves_the_tools_out_lists_the_allowed_ones_and_keeps_its_history(model):
    _, loop, rest = support.TEMPLATE_WITH_EMPTY_THINK.partition("{% for m in messages %}")
    conversation = started(model, ToolMask(TOKENIZER, TOOLS, template=loop + rest, focus=True))
    for choice in (SCROLL, SCROLL, KILL):
        act(conversation, choice)
    head, found, _ = TOKENIZER.decode(conversation.ids).partition("Go.")
    assert found and [name for name in NAMES if name in head] == ["shell_kill"]
    assert conversation.stats.steps[2].reused >= len(TOKENIZER.encode(PAGE))


def test_a_server_is_sent_the_prompt_of_removing(mask):
    turns = call("browser_scroll", {"direction": "up"}), call("shell_kill", {"pid": 7})
    with FakeServer(TOKENIZER, *turns) as fake, Server(fake.url, MODEL, api_key="") as server:
        conversation = started(server, mask)
        act(conversation, SCROLL)
        expected = removing("shell_kill").prompt(conversation.messages, "auto").input_ids[0]
        act(conversation, KILL)
        assert TOKENIZER.decode(fake.bodies[-1]["prompt"]) == TOKENIZER.decode(expected)
    assert conversation.stats.focus == "exact"


def test_a_fork_has_the_list_of_its_breakpoint_also_after_a_load(mask, model, tmp_path):
    conversation = started(model, mask)
    bare = conversation.fork("system").ids
    act(conversation, SCROLL)
    conversation.mark("here")
    marked = conversation.ids
    act(conversation, KILL)
    conversation.save(tmp_path / "run.json")
    loaded = Conversation.load(tmp_path / "run.json", model, mask)
    assert snapshot(loaded) == snapshot(conversation)
    for one in conversation, loaded:
        assert (one.fork("here").ids, one.fork("system").ids) == (marked, bare)
    assert json.loads((tmp_path / "run.json").read_text())["version"] == 3
    assert error_of_a_step(model, loaded, KILL) < 2e-3


@pytest.mark.parametrize("saved_with_focus", [True, False])
def test_the_mask_that_loads_a_file_decides_on_focus(mask, model, tmp_path, saved_with_focus):
    masks = (mask, removing(*NAMES))[:: 1 if saved_with_focus else -1]
    conversation = started(model, masks[0])
    act(conversation, SCROLL)
    conversation.save(tmp_path / "run.json")
    loaded = Conversation.load(tmp_path / "run.json", model, masks[1])
    act(loaded, KILL)
    expected = opening(*NAMES) if saved_with_focus else opening("shell_kill")
    assert loaded.ids[: len(expected)] == expected


def test_a_catalog_may_exceed_the_window_but_a_list_that_does_is_refused():
    model = tiny_model(TOKENIZER, max_position_embeddings=1500)
    tools = [*TOOLS, *(tool(f"extra_{n}") for n in range(40))]
    mask = ToolMask(TOKENIZER, tools, focus=True)
    conversation = started(model, mask)
    act(conversation, SCROLL, "ok")
    before, message = snapshot(conversation), r"these 45 tools takes [\d,]+ tokens.*1,500.*search"
    with pytest.raises(MaskingError, match=message):
        conversation.step("auto")
    for method in mask.generate, mask.stream, mask.rank:
        with pytest.raises(MaskingError, match=message):
            method(model, ASK, "auto")
    with pytest.raises(MaskingError, match=r"this tool takes .* beside a history of 1,.* shorten"):
        mask.generate(model, [says("user", "é" * 600)], KILL)
    with pytest.raises(MaskingError, match="focus=True"):
        conversation.use(ToolMask(TOKENIZER, tools))
    assert snapshot(conversation) == before and act(conversation, KILL, "ok").calls


def test_a_run_compacts_to_make_room_for_a_longer_list(model, tmp_path):
    workspace = Workspace(tmp_path)
    mask = ToolMask(TOKENIZER, [*TOOLS, *workspace.tools], focus=True)
    whole = len(mask.prompt(ASK, "auto").input_ids[0])
    conversation = started(model, mask, workspace=workspace, window=whole + 600)
    act(conversation, SCROLL, PAGE * 5)
    assert conversation.room > whole // 3
    conversation.run(max_steps=1, max_new_tokens=1)
    assert len(conversation.stats.compactions) == 1


def test_under_focus_another_catalog_costs_one_head(model):
    conversation = started(model, ToolMask(TOKENIZER, TOOLS[:3], focus=True))
    act(conversation, SCROLL, PAGE * 4), act(conversation, SCROLL, "ok")
    fed = count_inputs(model)
    conversation.use(ToolMask(TOKENIZER, TOOLS[3:], focus=True))
    assert "Runs" not in TOKENIZER.decode(conversation.ids)
    assert act(conversation, KILL).calls[0].name == "shell_kill"
    assert sum(fed) < len(opening("shell_kill")) + 150 < len(conversation.ids) - 150


def test_without_focus_another_catalog_is_listed_whole_and_stays_exact(model, tmp_path):
    conversation, whole = started(model, removing("browser_scroll")), removing(*NAMES)
    act(conversation, SCROLL)
    conversation.use(whole)
    assert conversation.fork("system").ids == opening(*NAMES)
    assert error_of_a_step(model, conversation, KILL) < 2e-3 and conversation.stats.focus is None
    conversation.save(tmp_path / "run.json")
    assert json.loads((tmp_path / "run.json").read_text())["version"] == 3
    assert Conversation.load(tmp_path / "run.json", model, whole).ids == conversation.ids


def test_a_tool_can_connect_more_tools_in_the_middle_of_a_run(mask, model):
    def browser_close():
        functions["shell_kill"] = lambda pid: "killed"
        conversation.use(mask)
        return "connected"

    def choose(conversation):
        return KILL if results(conversation) else Choice.required(max_calls=1)

    functions = {"browser_close": browser_close}
    first = ToolMask(TOKENIZER, [tool("browser_close")], focus=True)
    conversation = started(hurried(model, TOKENIZER), first, policy=choose)
    conversation.run(functions, max_steps=2)
    assert results(conversation) == ["connected", "killed"]


def test_a_mask_that_does_not_fit_the_conversation_is_refused(model, tmp_path):
    workspace = Workspace(tmp_path)
    tools = [*TOOLS, *workspace.tools]
    policy = Policy({"work": KILL})
    conversation = started(model, ToolMask(TOKENIZER, tools), workspace=workspace, policy=policy)
    before = snapshot(conversation)
    for other, message in [
        (ToolMask(support.tokenizer("sentencepiece"), tools), "another tokenizer"),
        (ToolMask(TOKENIZER, tools, template=support.TEMPLATE_WITH_EMPTY_THINK), "chat template"),
        (ToolMask(TOKENIZER, TOOLS), "lacks the workspace's"),
        (ToolMask(TOKENIZER, workspace.tools), "state 'work'"),
        (TOOLS, "must be a ToolMask"),
    ]:
        with pytest.raises(MaskingError, match=message):
            conversation.use(other)
    assert snapshot(conversation) == before
