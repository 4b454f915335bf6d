"""Names are tokenised only as far as they are needed, and come out as if tokenised whole."""

import json
from unittest.mock import patch

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from masking import Choice, MaskingError, ToolMask, load_tools
from masking.constraint.tokens import token_tables
from masking.tokenizer.vocabulary import Vocabulary
from tests import support
from tests.drive import passes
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


@needs_data
@pytest.mark.parametrize("lead", ["", '"', ' "', "=", "functions."])
def test_a_real_names_first_word_has_the_tokens_that_the_name_starts_with(tokenizer, lead):
    names = [t.name for path in (DATA / "catalogs").glob("*.json") for t in load_tools(path)]
    vocabulary = ToolMask(tokenizer, support.TOOLS)._vocabulary
    starts = token_tables(vocabulary).first_words(lead, names)
    wholes = vocabulary.encode_all([f'{lead}{name}",' for name in names])
    assert [whole[: len(start)] for start, whole in zip(starts, wholes, strict=True)] == starts
    assert sum(map(bool, starts)) > len(names) / 2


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
    with patch.object(
        Vocabulary, "encode_all", autospec=True, side_effect=Vocabulary.encode_all
    ) as encode_all:
        mask = ToolMask(granite, [tool(name) for name in names])
        assert passes(mask, granite, Choice.required(), call("page_7", {}))
    seen = json.dumps([one.args[1] for one in encode_all.call_args_list])
    assert {name for name in names if name in seen} == set(names[20:40])


def test_a_name_that_has_no_tokens_is_refused_at_once():
    tokenizer = byte_level({*pre_tokenizers.ByteLevel.alphabet()} - {"§"})
    with pytest.raises(MaskingError, match="has no tokens for"):
        ToolMask(tokenizer, [tool("read_§")])
