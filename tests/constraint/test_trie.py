"""Names are tokenised only as far as they are needed, and come out as if tokenised whole."""

import json
from functools import cache
from unittest.mock import patch

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from masking import Choice, MaskingError, ToolMask, load_tools
from tests import support
from tests.constraint.test_families import Model
from tests.drive import Call, accepts, passes, vocabulary_of
from tests.support import DATA, call, needs_data, tool


def byte_level(alphabet, merges=()):
    """With no splitting into words, so that its merges can cross a separator."""
    tokens = [*sorted(alphabet), *map("".join, merges)]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, list(merges)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    template = support.tokenizer("bytes").chat_template
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=template
    )


@cache
def real_names():
    files = (DATA / "catalogs").glob("*.json")
    return sorted({t.name for path in files for t in load_tools(path)})


@needs_data
@pytest.mark.parametrize("words", support.TOKENIZERS[:2])
@pytest.mark.parametrize("family", ["json_list", "tagged", "pythonic", "id_as_name"])
def test_every_real_name_passes_as_the_tokenizer_splits_it(family, words):
    one = Model(family, [tool(name) for name in real_names()], words)
    assert [name for name in real_names() if not one.passes(one.calls(Call(name, {})))] == []


@needs_data
def test_every_real_name_passes_in_a_hermes_call(tokenizer):
    mask = ToolMask(tokenizer, [tool(name) for name in real_names()])
    start = tokenizer.eos_token  # After an added token, no space is put before the text.
    for name in real_names():
        ids = tokenizer.encode(start + call(name, {}), add_special_tokens=False)[1:]
        assert accepts(mask, "required", ids), name


def test_a_word_is_not_cut_where_a_token_reaches_past_its_separator():
    # Alone, `go_` is `go|_`. In `go_n`, the merges that come first make it `g|o_n`.
    merges = [("_", "n"), ("o", "_n"), ("g", "o")]
    tokenizer = byte_level(pre_tokenizers.ByteLevel.alphabet(), merges)
    assert tokenizer.tokenize("go_n go_") == ["g", "o_n", "Ġ", "go", "_"]
    mask = ToolMask(tokenizer, [tool("go_n"), tool("go_x")])
    for name in ("go_n", "go_x"):
        assert passes(mask, tokenizer, Choice.required(), call(name, {}))


def test_a_call_has_only_the_names_with_its_first_word_tokenised(granite):
    names = [f"{word}_{n}" for word in ("browser", "page", "file") for n in range(20)]
    vocabulary = vocabulary_of(ToolMask(granite, support.TOOLS))
    with patch.object(vocabulary, "encode_all", wraps=vocabulary.encode_all) as encode_all:
        mask = ToolMask(granite, [tool(name) for name in names])
        assert passes(mask, granite, Choice.required(), call("page_7", {}))
    seen = json.dumps([one.args[0] for one in encode_all.call_args_list])
    assert {name for name in names if name in seen} == set(names[20:40])


def test_a_name_that_has_no_tokens_is_refused_at_once():
    tokenizer = byte_level({*pre_tokenizers.ByteLevel.alphabet()} - {"§"})
    with pytest.raises(MaskingError, match="has no tokens for"):
        ToolMask(tokenizer, [tool("read_§")])
