"""Models, tokenizers and templates load as they are published."""

import json
from importlib.resources import files

import pytest
import torch
import transformers

from masking import MaskingError, ToolMask
from masking.backends.models import load_model
from masking.cli import main
from tests import support
from tests.drive import prompt_ids
from tests.prompt.templates import with_template
from tests.support import ASK, HERMES_SOURCE, TOOLS

TOKENIZER = support.tokenizer("bytes")
SOURCE = HERMES_SOURCE.replace("a helpful assistant", "a lighthouse")
CLEAN = prompt_ids(ToolMask(TOKENIZER, TOOLS, template=SOURCE))


@pytest.mark.parametrize(
    "variant",
    [f"\ufeff{SOURCE}", f"{SOURCE}\n\n \n", f"{SOURCE}\x1a", SOURCE.replace("\n", "\r\n")],
)
def test_a_template_as_editors_save_it_reads_like_a_clean_one(variant, tmp_path):
    variant = variant.replace("add_generation_prompt -}}", "add_generation_prompt }}")
    (tmp_path / "a.jinja").write_bytes(variant.encode())
    assert prompt_ids(ToolMask(TOKENIZER, TOOLS, template=tmp_path / "a.jinja")) == CLEAN
    assert prompt_ids(ToolMask(with_template("bytes", variant), TOOLS)) == CLEAN


@pytest.mark.parametrize("text", ["", "\ufeff\n"])
def test_an_empty_template_is_an_error(text, tmp_path):
    (tmp_path / "a.jinja").write_text(text, encoding="utf-8")
    with pytest.raises(MaskingError, match=r"a\.jinja' is empty"):
        ToolMask(TOKENIZER, TOOLS, template=tmp_path / "a.jinja")
    with pytest.raises(MaskingError, match="model's chat template is empty"):
        ToolMask(with_template("bytes", text), TOOLS)
    assert ToolMask(with_template("bytes", text), TOOLS, template="hermes")


def test_a_template_that_only_the_processor_has_is_used(tmp_path):
    bare = with_template("bytes", None)
    bare.save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": SOURCE}))
    assert prompt_ids(ToolMask.from_pretrained(tmp_path, TOOLS)) == CLEAN
    processor = type("Processor", (), {"tokenizer": bare, "chat_template": SOURCE})()
    assert prompt_ids(ToolMask(processor, TOOLS)) == CLEAN
    assert bare.chat_template is None


def test_an_image_text_checkpoint_runs_on_text_in_the_given_dtype(tmp_path, capsys):
    size = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    size |= {"num_attention_heads": 2}
    text = {"model_type": "mistral", "vocab_size": len(TOKENIZER), "num_key_value_heads": 2, **size}
    config = transformers.Mistral3Config(
        text_config=text, vision_config={"model_type": "pixtral", **size}
    )
    transformers.Mistral3ForConditionalGeneration(config).save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS[2:3]))
    flags = ["--model", str(tmp_path), "--tools", str(tmp_path / "tools.json"), "--max-calls", "1"]
    assert main(["call", *flags, "--mode", "required", "--dtype", "bfloat16", "Close it."]) == 0
    assert "browser_close {}" in capsys.readouterr().out
    assert load_model(str(tmp_path), "cpu", "bfloat16").dtype == torch.bfloat16


def test_a_tokenizer_of_mistral_common_is_rebuilt_from_its_file(tmp_path):
    pytest.importorskip("mistral_common")
    tekken = files("mistral_common") / "data" / "tekken_240911.json"
    (tmp_path / "tekken.json").write_bytes(tekken.read_bytes())
    transformers.MistralConfig().save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    theirs = tokenizer.apply_chat_template(ASK, tools=TOOLS, return_dict=False)
    assert not hasattr(tokenizer, "backend_tokenizer")
    assert prompt_ids(ToolMask(tokenizer, TOOLS)) == theirs
