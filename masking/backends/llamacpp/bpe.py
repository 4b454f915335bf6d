"""The byte-level tokenizers of the common model families, straight from a GGUF file's header.

transformers builds nearly the same ones, but takes several times as long to import, read and copy
its way there. It is left with all other kinds.
"""

from __future__ import annotations

import mmap
import struct
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from masking.backends.llamacpp.file import ModelFile

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACE = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_WORD, _DIGITS, _SIGNS = _LEAD + r"\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+"
SPLITS = {
    **dict.fromkeys(
        ("llama-bpe", "dbrx", "lfm2"), (_CONTRACTION, _WORD, _DIGITS, _SIGNS + r"[\r\n]*")
    ),
    "qwen2": (_CONTRACTION, _WORD, r"\p{N}", _SIGNS + r"[\r\n]*"),
    "qwen35": (_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),
    "tekken": (*_CASED, r"\p{N}", _SIGNS + r"[\r\n/]*"),
    "gpt-4o": (*(f"{word}{_CONTRACTION}?" for word in _CASED), _DIGITS, _SIGNS + r"[\r\n/]*"),
}
"""For each name of a rule for splitting text, the kinds of piece that it tries before spaces."""
_WHOLE_WORDS = ("llama-bpe", "lfm2", "tekken")  # A piece that is a token needs no merges there.
_SPECIAL = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_INT32, _STRING, _ARRAY = 5, 8, 9  # Types of a value in the header.
_CONTROL, _USER_DEFINED = 3, 4  # Types of a token.


def read_bpe(file: ModelFile) -> PreTrainedTokenizerBase | None:
    """The file's tokenizer, or None if it is of another kind."""
    kinds = SPLITS.get(rule := file.metadata("tokenizer.ggml.pre") or "")
    if not kinds or file.metadata("tokenizer.ggml.model") != "gpt2":
        return None
    with open(file.path, "rb") as opened:
        header = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    with header:
        tokens, merges = _strings(header, "tokens"), _strings(header, "merges")
        at, count = _array(header, "token_type", _INT32)
        types = np.frombuffer(header[at : at + 4 * count], "<i4")
    if len(types) != len(tokens) or set("".join(tokens)) - set(pre_tokenizers.ByteLevel.alphabet()):
        return None
    from transformers import PreTrainedTokenizerFast

    # transformers makes a deep copy of what it is given, so the vocabulary goes in afterwards.
    tokenizer: Any = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
    backend = tokenizer.backend_tokenizer
    pairs = [merge.partition(" ")[::2] for merge in merges]
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    backend.model = models.BPE(ids, pairs, ignore_merges=rule in _WHOLE_WORDS)
    words = pre_tokenizers.Split(Regex("|".join([*kinds, _SPACE])), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    backend.decoder = decoders.ByteLevel()
    named = {
        name: int(text)
        for name, key in _SPECIAL.items()
        if (text := file.metadata(f"tokenizer.ggml.{key}_token_id"))
    }
    added = {*np.isin(types, (_CONTROL, _USER_DEFINED)).nonzero()[0].tolist(), *named.values()}
    special = (types != _USER_DEFINED).tolist()
    backend.add_tokens([AddedToken(tokens[i], special=special[i], normalized=False) for i in added])
    for name, token in named.items():
        setattr(tokenizer, name, tokens[token])
    tokenizer.add_bos_token = file.metadata("tokenizer.ggml.add_bos_token") == "true"
    tokenizer.add_eos_token = file.metadata("tokenizer.ggml.add_eos_token") == "true"
    tokenizer.chat_template = file.metadata("tokenizer.chat_template")
    return cast("PreTrainedTokenizerBase", tokenizer)


def _array(header: mmap.mmap, name: str, item_type: int) -> tuple[int, int]:
    """Where an array's items start, and their number. llama.cpp has checked the file's layout."""
    key = f"tokenizer.ggml.{name}".encode()
    entry = struct.pack(f"<Q{len(key)}sII", len(key), key, _ARRAY, item_type)
    if (at := header.find(entry, 0)) < 0:
        return 0, 0
    return at + len(entry) + 8, struct.unpack_from("<Q", header, at + len(entry))[0]


def _strings(header: mmap.mmap, name: str) -> list[str]:
    at, count = _array(header, name, _STRING)
    length_at, strings = struct.Struct("<Q").unpack_from, []
    for _ in range(count):
        start = at + 8
        at = start + length_at(header, at)[0]
        strings.append(header[start:at].decode())
    return strings
