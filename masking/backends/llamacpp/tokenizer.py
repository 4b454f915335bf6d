"""The tokenizer that a GGUF file describes, and whether a mask's tokenizer is that one."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from tokenizers import AddedToken

from masking.backends.llamacpp.bpe import read_bpe
from masking.backends.llamacpp.file import ModelFile
from masking.engine.core import MaskParts
from masking.errors import MaskingError
from masking.loading import importing
from masking.tokenizer.loaded import PROMPT_START

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_READ_FROM = "read_from"  # A key of a tokenizer's `init_kwargs`: the identity of its file.
# A GGUF only names its rules for splitting text, and transformers guesses at a name that it doesn't
# know. These are the kinds of text on which the rules of different models disagree.
_SAMPLES = (
    "Hello, world! I'm sure that WE'LL see it's camelCase, HTTPServer and snake_case_2.",
    "In 2024, 1234567 items cost $3.14159 or 1,000.50 € (12%): 007, 1e-9, v10.2.333",
    "def f(x):\n    if x:\n\t\treturn [1, 2]  # two  spaces\r\n\r\n\n}\n/usr/bin/env\n",
    '{"name": "get_weather", "arguments": {"city": "São Paulo", "days": [10, 200]}}\n</a>',
    "Привет, мир. 你好，世界。こんにちは 안녕하세요 नमस्ते مرحبا ไทย 🙂👍🏽 naïve",
)


def read_tokenizer(path: str | os.PathLike[str]) -> PreTrainedTokenizerBase:
    """The tokenizer as rebuilt from the file, if that splits text as llama.cpp does."""
    with importing("transformers"):
        file = ModelFile.with_vocabulary(path)
    from transformers import PreTrainedTokenizerFast

    folder, name = os.path.split(os.path.abspath(file.path))
    try:
        tokenizer = read_bpe(file)
        if tokenizer is None:
            # Not `from_pretrained`, which would also read any other model's files in that folder.
            tokenizer = PreTrainedTokenizerFast(gguf_file=name, name_or_path=folder)
    except Exception as error:  # The tokenizers library raises nothing more specific.
        raise _ask_for_name(file, str(error).partition("\n")[0].rstrip(".")) from error
    tokenizer.name_or_path, tokenizer.init_kwargs[_READ_FROM] = file.path, file.identity
    tools_template = file.metadata("tokenizer.chat_template.tool_use")
    tokenizer.chat_template = tools_template or tokenizer.chat_template
    if file.adds_bos and tokenizer.bos_token:
        tokenizer.init_kwargs[PROMPT_START] = tokenizer.bos_token
    _check_splits(tokenizer, file)
    # Rows that only pad the embedding have names such as "[PAD7]". They must not count as text.
    unused = tokenizer.convert_ids_to_tokens(file.tokens_with(file.api.LLAMA_TOKEN_ATTR_UNUSED))
    tokenizer.add_tokens([AddedToken(text, special=True, normalized=False) for text in unused])
    return tokenizer


def check_vocabulary(mask: MaskParts, file: ModelFile) -> None:
    """Refuse a mask for which some id spells something else than it does for the model."""
    if mask.tokenizer.init_kwargs.get(_READ_FROM) == file.identity:
        return
    advice = f"Make the mask with ToolMask.from_pretrained({file.path!r}, tools)."
    for token, ours in enumerate(mask.vocabulary.pieces[: file.width]):
        theirs = file.piece(token)
        if ours != theirs and ours and theirs and _plain(ours) != _plain(theirs):
            raise MaskingError(
                f"The mask's tokenizer is not the model's: token {token} is {ours!r:.40} for the "
                f"mask, and {theirs!r:.40} for the model. {advice}"
            )


def _plain(piece: bytes) -> bytes:
    """llama.cpp's converter writes the "▁" of an added token as a space."""
    return piece.replace("▁".encode(), b" ")


def _check_splits(tokenizer: PreTrainedTokenizerBase, file: ModelFile) -> None:
    for text in _SAMPLES:
        ids = tokenizer.encode(text, add_special_tokens=False)
        # llama.cpp ends the process on a byte that has no token, so that is ruled out first.
        if tokenizer.backend_tokenizer.decode(ids).strip() != text.strip():
            raise _ask_for_name(file, f"it can't spell {text!r:.40}")
        if ids != file.encode(text):
            raise _ask_for_name(file, f"it splits {text!r:.40} in another way than llama.cpp")
    markup = file.api.LLAMA_TOKEN_ATTR_CONTROL | file.api.LLAMA_TOKEN_ATTR_USER_DEFINED
    template, added = tokenizer.chat_template or "", tokenizer.added_tokens_decoder
    for token in file.tokens_with(markup):
        if token not in added and (text := file.piece(token).decode(errors="replace")) in template:
            raise _ask_for_name(file, f"it doesn't keep {text!r} as one token")


def _ask_for_name(file: ModelFile, cause: str) -> MaskingError:
    return MaskingError(
        f"Can't rebuild the tokenizer of {file.path!r}: {cause}. Name the model that "
        'the file was made from: ToolMask.from_pretrained("ORG/MODEL", tools), or on the command '
        "line --tokenizer ORG/MODEL."
    )
