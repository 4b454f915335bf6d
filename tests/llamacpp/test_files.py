"""What a GGUF file gives a mask, and files that aren't what they should be."""

import json
import subprocess
import sys
from copy import deepcopy

import numpy as np
import pytest
from transformers import PreTrainedTokenizerFast

from masking import LlamaCpp, MaskingError, ToolMask
from masking.backends.llamacpp.bpe import SPLITS
from masking.backends.llamacpp.file import ModelFile
from masking.backends.models import load_tokenizer
from masking.cli import main
from tests.decoding.models import MASK, TOKENIZER
from tests.llamacpp.files import file_of, weights, write
from tests.llamacpp.models import ROUNDING, shared
from tests.support import ASK, TEMPLATE_WITH_EMPTY_THINK, TOOLS, tokenizer


def test_one_file_gives_the_vocabulary_and_the_template(capfd):
    mask = ToolMask.from_pretrained(file_of(), TOOLS)
    original = ToolMask(TOKENIZER, TOOLS, template=TEMPLATE_WITH_EMPTY_THINK)
    model = LlamaCpp(file_of())
    ours, theirs = (m.generate(model, ASK, "required", max_new_tokens=30) for m in (mask, original))
    assert ours == theirs and ours.usage.prompt_tokens == theirs.usage.prompt_tokens
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("rule", SPLITS)
def test_a_common_tokenizer_is_the_one_that_transformers_would_build(tmp_path, rule):
    settings = {"tokenizer.ggml.pre": rule, "tokenizer.ggml.add_bos_token": rule == "lfm2"}
    settings["tokenizer.ggml.bos_token_id"] = TOKENIZER.pad_token_id
    ours = load_tokenizer(write(tmp_path / "a.gguf", **settings))
    theirs = PreTrainedTokenizerFast(gguf_file="a.gguf", name_or_path=str(tmp_path))
    built = [json.loads(each.backend_tokenizer.to_str()) for each in (ours, theirs)]
    for part in ("added_tokens", "normalizer", "pre_tokenizer", "decoder"):
        assert built[0][part] == built[1][part]
    assert ours.special_tokens_map == theirs.special_tokens_map
    assert ours.chat_template == theirs.chat_template and len(ours) == len(theirs)
    text = "<tool_call>It's 東京 <|im_end|>"
    assert ours.encode(text) == theirs.encode(text) == deepcopy(ours).encode(text)


@pytest.mark.parametrize("rule", SPLITS)
def test_a_word_that_no_merges_lead_to_is_split_as_llama_cpp_splits_it(tmp_path, rule):
    settings = {"tokenizer.ggml.pre": rule, "tokenizer.ggml.merges": ["i d"]}
    ours = load_tokenizer(path := write(tmp_path / "a.gguf", **settings))
    theirs = ModelFile(path, gpu_layers=None).encode("browser")
    assert ours.encode("browser", add_special_tokens=False) == theirs


def test_a_file_that_is_replaced_under_a_loaded_model_is_read_again(tmp_path):
    model = LlamaCpp(path := write(tmp_path / "a.gguf"))
    assert load_tokenizer(path).chat_template == TEMPLATE_WITH_EMPTY_THINK
    tools_template = {"tokenizer.chat_template.tool_use": "{{ 1 }}"}
    write(tmp_path / "b.gguf", **tools_template).replace(path)
    assert load_tokenizer(path).chat_template == "{{ 1 }}" and model.window


def test_a_file_without_types_of_tokens_is_left_to_transformers(tmp_path):
    settings = {"tokenizer.ggml.pre": "qwen2", "tokenizer.ggml.token_type": None}
    path = write(tmp_path / "a.gguf", **settings, **{"tokenizer.chat_template": "{{ 1 }}"})
    assert load_tokenizer(path).eos_token_id == TOKENIZER.eos_token_id


def test_a_tokenizer_that_is_rebuilt_wrongly_is_asked_for_by_name(tmp_path, granite):
    path = write(tmp_path / "a.gguf", tok=granite, tensors={}, **{"tokenizer.ggml.pre": "viking"})
    with pytest.raises(MaskingError, match=r"another way than llama.cpp.*--tokenizer"):
        ToolMask.from_pretrained(path, TOOLS)


def test_a_mask_with_another_tokenizer_is_refused_before_the_first_step():
    mask = ToolMask(tokenizer("sentencepiece"), TOOLS)
    for use in (mask.generate, mask.stream, mask.rank):
        with pytest.raises(MaskingError, match="tokenizer is not the model's"):
            use(shared(), ASK, "required")


DAMAGE = {
    "not a GGUF file": lambda data: b"<!DOCTYPE html>" + data,
    "starts with b''": lambda data: b"",
    "starts with .*git-lfs": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    "version": lambda data: data[:4] + b"\xff\0\0\0" + data[8:],
    "download it again": lambda data: data[:300],
    "not within the file bounds": lambda data: data[:-500],
}


@pytest.mark.parametrize("says", DAMAGE)
def test_a_damaged_file_is_an_error_that_names_the_cause(tmp_path, says):
    (tmp_path / "a.gguf").write_bytes(DAMAGE[says](file_of().read_bytes()))
    with pytest.raises(MaskingError, match=says):
        LlamaCpp(tmp_path / "a.gguf")


def test_a_missing_or_foreign_file_is_an_error(tmp_path):
    broken = weights() | {"output.bias": np.full(len(TOKENIZER), np.nan, np.float32)}
    for path, says in [
        (tmp_path / "no.gguf", "No such file"),
        (tmp_path, "Is a directory"),
        (write(tmp_path / "a.gguf", architecture="novel"), "unknown model architecture"),
        (write(tmp_path / "b.gguf", tensors={}), "token_embd"),
        (write(tmp_path / "c.gguf", tensors=broken), "not numbers"),
        (7, "not a int"),
    ]:
        with pytest.raises(MaskingError, match=says):
            LlamaCpp(path)
    with pytest.raises(MaskingError, match="No such file"):
        ToolMask.from_pretrained(tmp_path / "no.gguf", TOOLS)


@pytest.mark.parametrize(
    "keywords",
    [{"window": 0}, {"window": 10**6}, {"threads": 0}, {"gpu_layers": "all"}, {"cache_bytes": -1}],
    ids=str,
)
def test_a_bad_keyword_is_named(keywords):
    with pytest.raises(MaskingError, match=next(iter(keywords))):
        LlamaCpp(file_of(), **keywords)


def test_without_the_library_the_extra_is_named():
    program = "import sys; sys.modules['llama_cpp'] = None; from masking import LlamaCpp; "
    command = [sys.executable, "-c", program + "LlamaCpp(sys.argv[1])", file_of()]
    error = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()[-1]
    assert "MaskingError: " in error and "[llamacpp]" in error


def test_the_command_line_takes_a_file_and_keeps_its_prompt_on_disk(tmp_path, capsys):
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    command = ["call", "Close it", "--tools", str(tmp_path / "tools.json"), "--json"]
    command += ["--mode", "specified", "--allow", "browser_close", "--max-calls", "1"]
    command += ["--model", str(file_of())]
    turns = []
    for _ in range(2):
        assert main([*command, "--cache-dir", str(tmp_path / "cache")]) == 0
        turns.append(json.loads(capsys.readouterr().out))
    assert [turn["calls"][0]["name"] for turn in turns] == ["browser_close"] * 2
    assert turns[0]["usage"]["cached_tokens"] == 0 and turns[1]["usage"]["cached_tokens"] > 500


def test_the_demo_runs_on_a_file(capsys):
    assert main(["demo", "--model", str(file_of())]) == 0
    assert "Choice.none()" in capsys.readouterr().out


@pytest.mark.parametrize("written", ["", "{{ bos_token }}"])
def test_a_prompt_starts_with_one_bos_if_the_file_asks_for_that(tmp_path, written):
    bos = TOKENIZER.vocab["<|endoftext|>"]
    asks = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": bos}
    path = write(tmp_path / "a.gguf", tensors={}, **asks)
    mask = ToolMask.from_pretrained(path, TOOLS, template=written + TEMPLATE_WITH_EMPTY_THINK)
    plain = ToolMask.from_pretrained(file_of(), TOOLS).prompt(ASK, "auto").input_ids[0].tolist()
    assert mask.prompt(ASK, "auto").input_ids[0].tolist() == [bos, *plain]


def test_a_files_sampling_settings_are_the_defaults(tmp_path):
    settings = {"general.sampling.temp": 1.5, "general.sampling.top_k": 5}
    model, mask = LlamaCpp(write(tmp_path / "a.gguf", **settings)), ToolMask(TOKENIZER, TOOLS)

    def ids(model, **options):
        return mask.generate(model, ASK, "none", max_new_tokens=12, **options).ids

    plain = LlamaCpp(file_of())
    assert ids(model, seed=1) == ids(plain, seed=1, temperature=1.5, top_k=5) != ids(plain)
    assert ids(model, do_sample=False) == ids(plain)


def test_a_quantized_file_gives_the_models_own_logprobs(tmp_path):
    """On some CPUs, its keys and values are of another type."""
    model = LlamaCpp(write(tmp_path / "q8.gguf", **{"general.file_type": 7}), window=2048)
    ours, theirs = (
        MASK.generate(one, ASK, "none", max_new_tokens=1, logprobs=True).logprobs[0]
        for one in (model, shared())
    )
    assert ours.raw == pytest.approx(theirs.raw, abs=8 * ROUNDING)


def test_a_quantized_files_keys_can_be_moved(tmp_path):
    model = LlamaCpp(write(tmp_path / "q8.gguf", **{"general.file_type": 7}), window=2048)
    assert model.runner.shifts
