from dataclasses import replace

import pytest

from masking import MaskingError, ToolMask
from tests import support
from tests.drive import (
    CallFormat,
    TurnStart,
    pieces_of,
    prompt_ids,
)
from tests.formats.support import tokenizer_for
from tests.prompt.templates import (
    FOLDER,
    HERMES_3,
    HISTORY,
    QWEN_2_5,
    QWEN_3,
    QWEN_3_INSTRUCT,
    Setup,
    says,
    with_template,
)
from tests.support import ASK, HERMES_SOURCE, needs_data


def hermes(header="<|im_start|>assistant\n", end="<|im_end|>", empty_think=""):
    start = TurnStart(header, empty_think)
    return CallFormat(start, start, end, end)


TOOLS = support.TOOLS
LLAMA = FOLDER / "meta-llama-Llama-3.1-8B-Instruct.jinja"
OTHER_FORMATS = {
    FOLDER / "Qwen3.5-4B.jinja": "<function=",
    LLAMA: '"parameters"',
    FOLDER / "mistralai-Mistral-Nemo-Instruct-2407.jinja": "[TOOL_CALLS]",
}


def test_granite_has_its_own_layout(granite):
    header = "<|start_of_role|>assistant<|end_of_role|>"
    assert ToolMask(granite, TOOLS).format == hermes(header, "<|end_of_text|>")


@needs_data
@pytest.mark.parametrize("path", [HERMES_3, QWEN_2_5, QWEN_3_INSTRUCT, QWEN_3])
def test_hermes_format_templates_are_read(smol, path):
    think = "<think>\n\n</think>\n\n" if path == QWEN_3 else ""
    after_text = "" if path == HERMES_3 else "\n"  # That one leaves the text out.
    expected = replace(hermes(empty_think=think), after_text=after_text)
    assert ToolMask(smol, TOOLS, template=path).format == expected


@needs_data
@pytest.mark.parametrize(("path", "sample"), OTHER_FORMATS.items())
def test_other_formats_need_their_own_tokenizer(granite, path, sample):
    with pytest.raises(MaskingError, match=r"no assistant header.*template='hermes'") as raised:
        ToolMask(granite, TOOLS, template=path)
    assert "\n" not in str(raised.value)
    assert sample in ToolMask(tokenizer_for(path.stem), TOOLS).format.sample


def test_a_layout_with_other_whitespace_is_read(smol):
    source = HERMES_SOURCE.replace("""<tool_call>\\n{"name": "' ~""", """<tool_call>{"name":"' ~""")
    source = source.replace('"}\\n</tool_call>"', '"}</tool_call>"').replace(
        '"\\n" if m', '"" if m'
    )
    layout = ToolMask(smol, TOOLS, template=source).format
    assert (layout.before_name, layout.between_calls) == ('<tool_call>{"name":"', "")
    assert layout.after_arguments == "}</tool_call>"


@pytest.mark.parametrize(
    ("suffix", "empty"),
    [
        ("<think>\n", "<think>\n\n</think>\n\n"),
        ("<think>{{ '\\n' if enable_thinking else '</think>' }}", "<think></think>"),
    ],
)
def test_a_prompt_that_opens_a_think_block_stops_at_the_header(smol, suffix, empty):
    mask = ToolMask(smol, TOOLS, template=HERMES_SOURCE + suffix + "{{ '' }}")
    assert mask.format.after_user[1:] == (empty, "<think>\n")
    assert prompt_ids(mask, ASK) == prompt_ids(ToolMask(smol, TOOLS), ASK)


def test_a_template_that_drops_tools_gets_ours(smol):
    mask = ToolMask(smol, TOOLS)
    text = smol.decode(prompt_ids(mask, HISTORY))
    assert mask.format == hermes()
    assert all(f'"name": "{tool["function"]["name"]}"' in text for tool in TOOLS)
    assert support.call("browser_open", {"url": "b.example", "tab": 2}) in text


def test_a_missing_template_gets_ours_in_chatml():
    assert prompt_ids(ToolMask(with_template("bytes", None), TOOLS), ASK) == Setup(
        "bytes"
    ).reference(ASK)


def test_a_template_that_asks_for_calls_but_forgets_them_gets_ours(smol):
    forgetful = "<tool_call>{{ tools }}" + smol.chat_template
    assert '"url": "b.example"' in smol.decode(
        prompt_ids(ToolMask(smol, TOOLS, template=forgetful), HISTORY)
    )


def test_ours_takes_the_models_own_frame(granite):
    text = granite.decode(prompt_ids(ToolMask(granite, TOOLS, template="hermes"), HISTORY[:2]))
    assert text.startswith("<|start_of_role|>system<|end_of_role|>Be <b>brief</b>.\n\n# Tools")
    assert text.endswith("\n\n<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>")
    assert "<|im_start|>" not in text


@needs_data
def test_ours_can_be_imposed_on_another_format():
    markers = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<s>"]
    tokenizer = with_template("bytes", LLAMA.read_text(), markers)
    tokenizer.bos_token = "<s>"
    text = tokenizer.decode(prompt_ids(ToolMask(tokenizer, TOOLS, template="hermes"), ASK))
    assert text.startswith("<s><|start_header_id|>system<|end_header_id|>\n\nYou are")
    assert text.endswith(".com<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n")


def test_a_frame_without_a_system_role_puts_the_tools_in_a_user_turn():
    source = (
        "{% for m in messages %}{{ raise_exception('no system') if m.role == 'system' }}"
        "<turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n{{ m.content }}</turn>\n"
        "{% endfor %}<turn>model\n{{ '' }}"
    )
    tokenizer = with_template("bytes", source, ["<turn>", "</turn>"])
    mask = ToolMask(tokenizer, TOOLS)
    assert mask.format == hermes("<turn>model\n", "</turn>")
    assert tokenizer.decode(pieces_of(mask).opening("Hi.")).startswith("<turn>user\nHi.\n\n# Tools")


def test_a_header_without_a_control_token_is_refused(granite):
    with pytest.raises(MaskingError, match="no assistant header that starts with a special token"):
        ToolMask(granite, TOOLS, template=HERMES_SOURCE)


def test_the_tool_use_template_of_several_is_taken(smol):
    templates = {"default": smol.chat_template, "tool_use": "Mine" + HERMES_SOURCE}
    tokenizer = with_template("bytes", templates)
    assert tokenizer.decode(prompt_ids(ToolMask(tokenizer, TOOLS), ASK)).startswith("Mine")


def test_a_template_file_is_read_however_it_was_saved(smol, tmp_path):
    path = tmp_path / "windows.jinja"
    path.write_bytes(b"\xef\xbb\xbf" + HERMES_SOURCE.replace("\n", "\r\n").encode())
    assert prompt_ids(ToolMask(smol, TOOLS, template=str(path)), HISTORY) == prompt_ids(
        ToolMask(smol, TOOLS), HISTORY
    )


@pytest.mark.parametrize(
    ("template", "cause"),
    [("hermes3", "Can't read the template 'hermes3'"), ("{% if %}", "TemplateSyntaxError")],
)
def test_a_bad_template_is_refused(smol, template, cause):
    with pytest.raises(MaskingError, match=cause):
        ToolMask(smol, TOOLS, template=template)


def test_what_a_template_objects_to_is_reported(smol):
    picky = "{{ raise_exception('Too\\nrude') if 'now' in messages[-1].content }}" + HERMES_SOURCE
    with pytest.raises(MaskingError, match="Too rude"):
        prompt_ids(ToolMask(smol, TOOLS, template=picky), [says("user", "now")])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "has no chat template"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}### Reply:", "ends with '### Reply"),
    ],
)
def test_when_ours_does_not_fit_either_the_error_is_about_the_models_own(source, cause):
    with pytest.raises(MaskingError, match=cause):
        ToolMask(with_template("granite", source), TOOLS)
