"""What each kind of turn may hold."""

from copy import deepcopy

import pytest
from tokenizers import normalizers

from masking import Choice, ToolMask
from tests import support
from tests.drive import (
    constraint_of,
    passes,
    passes_ids,
    state_after,
    turn_ids,
    vocabulary_of,
)
from tests.support import ASK, TOOLS, call, tool

OPEN = call("browser_open", {"url": "https://example.com"})
CLOSE = call("browser_close", {})
RUN = call("shell_run", {"command": "ls"})
THOUGHT = "<think>\nLet me see.\n</think>\n\n"


@pytest.fixture(scope="module", params=[*support.TOKENIZERS, "bytes", "legacy"])
def tokenizer(request):
    return support.tokenizer(request.param)


@pytest.fixture(scope="module")
def mask(tokenizer):
    return ToolMask(tokenizer, TOOLS)


@pytest.mark.parametrize(
    ("choice", "good", "bad"),
    [
        (
            Choice.auto(),
            ["", "Hello.", "a < b, <tool> c", OPEN, f"Sure.\n{OPEN}", f"{OPEN}\n{RUN}"],
            [f"{OPEN}\nDone.", f"{OPEN}\n", call("browser_opens", {}), "<tool_call>"],
        ),
        (Choice.auto("shell_*"), ["Hello.", RUN], [OPEN, f"{RUN}\n{OPEN}"]),
        (
            Choice.required(),
            [OPEN, CLOSE, f"{CLOSE}\n{OPEN}\n{RUN}"],
            ["", "Hello.", f"Sure.\n{OPEN}", f"{OPEN},\n{RUN}", f"{OPEN}\n\n{RUN}", OPEN[:-1]],
        ),
        (Choice.required(deny="shell_*"), [OPEN], [RUN]),
        (Choice.specified("browser_*", deny="*_close"), [OPEN], [RUN, CLOSE, "Hello."]),
        (Choice.specified("*_[cr]*"), [CLOSE, RUN], [OPEN]),
        (Choice.required(max_calls=1), [OPEN, CLOSE], [f"{OPEN}\n{RUN}", f"{CLOSE}\n{RUN}"]),
        (Choice.auto(max_calls=2), [f"{OPEN}\n{RUN}"], [f"{OPEN}\n{RUN}\n{CLOSE}"]),
        (Choice.none(), ["Hello.", "<tool_call"], [OPEN, f"Sure.\n{OPEN}", f"{THOUGHT}Hi"]),
        (
            Choice.required(think=True),
            [OPEN, THOUGHT + OPEN, f"<think>\n\n</think>\n{OPEN}"],
            [THOUGHT, f"{THOUGHT}Hi", "<think>\nHm", f"<think>\n{OPEN}\n</think>\n\n{OPEN}"],
        ),
        (Choice.auto("shell_*", think=True), [f"{THOUGHT}Hi", THOUGHT + RUN], [THOUGHT + OPEN]),
        (Choice.none(think=True), [f"{THOUGHT}Hi"], [THOUGHT + RUN]),
        (Choice.required(), [OPEN], [THOUGHT + OPEN]),
    ],
    ids=repr,
)
def test_a_turn_follows_its_choice(mask, tokenizer, choice, good, bad):
    assert [text for text in good if not passes(mask, tokenizer, choice, text)] == []
    assert [text for text in bad if passes(mask, tokenizer, choice, text)] == []


@pytest.mark.parametrize("choice", [Choice.none(), Choice.auto("shell_*")], ids=repr)
def test_an_opener_spelled_byte_by_byte_escapes_no_mode(mask, tokenizer, choice):
    bytewise = [vocabulary_of(mask).byte_tokens[byte] for byte in b"x<<tool_call>"]
    prompt, _ = turn_ids(mask, tokenizer, "")
    assert passes_ids(mask, choice, prompt, bytewise[:-1])
    rest = vocabulary_of(mask).encode(OPEN.removeprefix("<tool_call>").encode())
    assert not passes_ids(mask, choice, prompt, bytewise + rest)


def test_tags_in_a_string_are_data(mask, tokenizer):
    text = call("shell_run", {"command": f"echo {CLOSE} <think> </tool_response>"})
    assert passes(mask, tokenizer, Choice.required(max_calls=1), text)
    prompt, turn = turn_ids(mask, tokenizer, text)
    assert [c.name for c in mask.parse(prompt + turn).calls] == ["shell_run"]


def test_control_tokens_are_banned_everywhere_and_ends_inside_calls_and_thinking(granite):
    mask = ToolMask(granite, TOOLS)
    prompt, turn = turn_ids(mask, granite, f"{THOUGHT}Sure.\n{OPEN}")
    allowed = mask.allowed(prompt + turn, Choice.auto(think=True))
    markup = ["<|start_of_role|>", "<|end_of_role|>", "<tools>", "<|filename|>", "<|pad|>"]
    assert not allowed[:, granite.convert_tokens_to_ids(markup)].any()
    may_end = allowed[:, granite.eos_token_id].tolist()
    thinking, calling = (
        slice(turn.index(granite.vocab[f"<{tag}>"]) + 1, turn.index(granite.vocab[f"</{tag}>"]) + 1)
        for tag in ("think", "tool_call")
    )
    assert not any(may_end[thinking] + may_end[calling])
    assert may_end[0] and may_end[-1]


def test_the_text_of_a_control_token_can_be_spelled(granite):
    mask = ToolMask(granite, [tool("say", {"a": {"type": "string"}, "b": {"const": "<tools>"}})])
    prompt, _ = turn_ids(mask, granite, "")
    text = call("say", {"a": "<|end_of_text|>", "b": "<tools>"})
    turn = [*vocabulary_of(mask).encode(text.encode()), granite.eos_token_id]
    assert passes_ids(mask, "required", prompt, turn)
    assert mask.parse(prompt + turn).calls[0].arguments == {"a": "<|end_of_text|>", "b": "<tools>"}


def test_an_ordinary_token_that_ends_the_turn_is_banned_in_a_call(granite):
    stop = granite.vocab["ls"]
    mask = ToolMask(granite, TOOLS, eos_token_id=[stop])
    prompt, turn = turn_ids(mask, granite, OPEN)
    assert mask.allowed(prompt + turn, "required")[:, stop].tolist() == [
        *[False] * (len(turn) - 1),
        True,
    ]


@pytest.mark.parametrize("budget", [1, 5])
def test_a_think_budget_closes_the_block_by_force(mask, tokenizer, budget):
    vocabulary, choice = vocabulary_of(mask), Choice.required(think=budget)
    prompt, _ = turn_ids(mask, tokenizer, "")
    opened = [vocabulary.byte_tokens[b] for b in b"x" * budget]
    head = vocabulary.encode(b"<think>")
    rest = vocabulary.encode(vocabulary.as_tokenized(f"</think>\n\n{CLOSE}").encode())
    assert passes_ids(mask, choice, prompt, head + opened + rest)
    assert passes_ids(mask, choice, prompt, head + opened[1:] + rest)
    assert not passes_ids(mask, choice, prompt, head + opened + opened[:1])


def test_names_that_overlap_or_are_not_ascii_keep_their_own_schemas(tokenizer):
    names = [
        "brew",
        "brew_tea",
        "brew.",
        "pot.brew-tea",
        "brühen",
        "茶を入れる",
        "🦔",
        "🦦",
        "a[1]",
    ]
    mask = ToolMask(tokenizer, [tool(name, {"n": {"const": n}}) for n, name in enumerate(names)])
    for n, name in enumerate(names):
        assert passes(mask, tokenizer, Choice.specified(name), call(name, {"n": n}))
        assert passes(mask, tokenizer, Choice.required(), call(name, {"n": n}))
        assert not passes(mask, tokenizer, Choice.required(deny=name), call(name, {"n": n}))
        assert not passes(mask, tokenizer, Choice.required(), call(name, {"n": n + 1}))
    for invented in ("brew_", "brew_teas", "Brew", "", "🦕"):
        assert not passes(mask, tokenizer, Choice.required(), call(invented, {"n": 0}))


@pytest.mark.parametrize("repeat", ['"a"', '"\\u0061"', '""'])
def test_a_free_form_object_takes_each_key_once(tokenizer, repeat):
    mask = ToolMask(tokenizer, [tool("keep", {"data": {"type": "object"}})])
    text = call("keep", {"data": {"a": 1, "": {"a": 2}, "KEY": 3}})
    assert passes(mask, tokenizer, "required", text.replace('"KEY"', '"ab"'))
    assert not passes(mask, tokenizer, "required", text.replace('"KEY"', repeat))


def test_tags_that_a_tokenizer_only_finds_after_a_space_are_spelled_out():
    tokenizer = deepcopy(support.tokenizer("sentencepiece"))
    backend = tokenizer.backend_tokenizer
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    mask = ToolMask(tokenizer, TOOLS)
    ids = tokenizer.encode(f"<|im_start|>assistant\n{OPEN}\n{RUN}<|im_end|>")
    allowed = mask.allowed(ids, "required")
    assert allowed[range(len(allowed)), ids[-len(allowed) :]].all()
    assert len(mask.parse(ids).calls) == 2


def test_fixed_text_is_forced_token_by_token(granite):
    mask = ToolMask(granite, TOOLS)
    prompt, turn = turn_ids(mask, granite, CLOSE)
    counts = mask.allowed(prompt + turn, Choice.specified("*_close", max_calls=1)).sum(1).tolist()
    assert counts == [1] * len(turn)


def prefill_ids(mask, choice):
    bare = mask.prompt(ASK, choice, prefill=False)["input_ids"].shape[1]
    return mask.prompt(ASK, choice)["input_ids"][0, bare:].tolist()


def test_prefills_on_granite(granite):
    mask = ToolMask(granite, TOOLS)
    assert mask.prefill(Choice.auto("browser_*")) == mask.prefill(Choice.none()) == ""
    assert mask.prefill(Choice.required()) == "<tool_call>"
    assert mask.prefill(Choice.specified("*")) == '<tool_call>\n{"name": "'
    assert mask.prefill(Choice.specified("browser_*")) == '<tool_call>\n{"name": "browser'
    assert mask.prefill(Choice.specified("shell_run")).endswith('"shell_run", "arguments":')
    assert mask.prefill(Choice.specified("browser_*", think=True)) == ""


@pytest.mark.parametrize("choice", [Choice.required(), Choice.specified("browser_*")], ids=repr)
def test_a_prefill_is_the_start_of_the_tokenizers_own_split(mask, tokenizer, choice):
    ids = prefill_ids(mask, choice)
    assert ids
    for text in (OPEN, CLOSE):
        assert turn_ids(mask, tokenizer, text)[1][: len(ids)] == ids


@pytest.mark.parametrize("kind", ["smol", "sentencepiece", "bytes", "legacy"])
def test_an_empty_think_block_is_prefilled_and_may_also_be_generated(kind):
    tokenizer = support.tokenizer(kind)
    mask = ToolMask(tokenizer, TOOLS, template=support.TEMPLATE_WITH_EMPTY_THINK)
    empty = "<think>\n\n</think>\n\n"
    spelled = vocabulary_of(mask).as_tokenized
    assert mask.prefill(Choice.none()) == spelled(empty)
    assert mask.prefill(Choice.specified("*")).startswith(spelled(empty + "<tool_call>\n"))
    assert mask.prefill(Choice.required(think=True)) == ""
    prompt, _ = turn_ids(mask, tokenizer, "")
    for choice in (Choice.auto(), Choice.required(), Choice.specified("browser_*")):
        assert passes_ids(mask, choice, prompt, prefill_ids(mask, choice))
        assert passes(mask, tokenizer, choice, empty + OPEN)
        assert passes(mask, tokenizer, choice, OPEN)
        assert not passes(mask, tokenizer, choice, THOUGHT + OPEN)
    assert passes(mask, tokenizer, Choice.none(), empty + "Hello.")


def test_the_templates_own_rendering_passes_with_all_that_follows_its_end(granite):
    made = {"function": {"name": "browser_close", "arguments": {}}}
    messages = [*ASK, {"role": "assistant", "content": "", "tool_calls": [made]}]
    ids = granite.apply_chat_template(messages, tools=TOOLS)["input_ids"]
    assert ids[-1] != granite.eos_token_id
    ids += [granite.pad_token_id] * 2
    rows = ToolMask(granite, TOOLS).allowed(ids, "required")
    assert rows[range(len(rows)), ids[-len(rows) :]].all()
    assert rows.all(1).tolist() == [False] * (len(rows) - 3) + [True] * 3


def test_a_narrowed_state_knows_what_the_tools_own_schema_allows(granite):
    mask = ToolMask(granite, TOOLS)
    narrow = {"browser_open": {"url": {"enum": ["notes.txt"]}, "tab": {"maximum": 3}}}
    narrowed = constraint_of(mask, Choice.required(narrow=narrow))
    prompt, ids = turn_ids(
        mask, granite, f"{call('browser_open', {'url': 'notes.txt', 'tab': 2})}\n{RUN}"
    )
    plain, answered, wider = mask.allowed(prompt + ids, "required"), [], 0
    for n, token in enumerate(ids):
        state = state_after(narrowed, ids[:n])
        if own := narrowed.allowed_without_narrow(state):
            assert own.to_array(own.size).tolist() == plain[n].tolist()
            answered.append(token)
            wider += len(own) > len(narrowed.allowed(state))
    assert granite.decode(answered) == ' {"url": "notes.txt", "tab": 2}}\n</tool_call>'
    assert wider >= 3
