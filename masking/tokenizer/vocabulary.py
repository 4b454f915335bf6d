"""A tokenizer as bytes: the bytes of each token, and the tokens of given bytes."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import chain
from numbers import Integral
from threading import Lock
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

from tokenizers import AddedToken, Tokenizer

from masking.errors import MaskingError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_T = TypeVar("_T")
_Sequence = TypeVar("_Sequence", list[str], tuple[int, ...], bytes, str)
# Text in brackets, or a word between brackets and bars of any kind, such as `]~b]`.
_MARKUP = re.compile(r"<.+>|\[.+\]|[][<>|｜〈〉].*\w.*[][<>|｜〈〉]", re.DOTALL)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_SHARED: WeakKeyDictionary[Any, dict[object, Vocabulary]] = WeakKeyDictionary()


class Vocabulary:
    """The tokens of one tokenizer, in three classes.

    *Tags* are a call format's markers, such as `<tool_call>`, where the tokenizer has them.
    *Control* tokens are all other added markup, the ends of a turn, and ids that spell nothing.
    The rest are *ordinary*.

    Attributes:
        pieces: each token's bytes. A control token has its own text.
        tags: the id of each tag that is one token.
        byte_tokens: the ordinary token for each single byte that has one.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, tags: Collection[str], ends: Iterable[int]
    ) -> None:
        backend: Tokenizer = tokenizer.backend_tokenizer
        added = backend.get_added_tokens_decoder()
        self.pieces = _pieces(backend)
        self.size = len(self.pieces)
        found = _found_anywhere(backend)
        self.tags = {text: i for text, i in found.items() if text in tags}
        markup = {
            i
            for i, token in added.items()
            if _is_markup(token)
            and not (_BYTE_TOKEN.fullmatch(token.content) and len(self.pieces[i]) == 1)
        }
        unknown = backend.token_to_id(getattr(backend.model, "unk_token", None) or "")
        silent = {i for i, piece in enumerate(self.pieces) if not piece or i == unknown}
        self.control = frozenset((markup - set(self.tags.values())) | silent | set(ends))
        self.byte_tokens = {
            piece[0]: i
            for i, piece in enumerate(self.pieces)
            if len(piece) == 1 and i not in self.control
        }
        plain = {token.content: i for i, token in added.items() if i not in markup}
        self._added = {text: i for text, i in plain.items() if not _BYTE_TOKEN.fullmatch(text)}
        self._added |= self.tags
        self._spaced = _followed_by_space(backend)
        self._encoder = _verbatim_encoder(backend)
        self._encoder.add_tokens([AddedToken(text, normalized=False) for text in self._added])
        # Outside the model's own vocabulary, the encoder numbers added tokens in its own way.
        self._renumber = {self._encoder.token_to_id(text): i for text, i in self._added.items()}

    @classmethod
    def of(
        cls, tokenizer: PreTrainedTokenizerBase, tags: Collection[str], ends: Iterable[int] = ()
    ) -> Vocabulary:
        """The vocabulary of `tokenizer`, built once and shared by all masks over it."""
        added = _added_tokens(tokenizer)
        ordinary_ends = frozenset(i for i in ends if i not in added or not added[i].special)
        known = _SHARED.setdefault(tokenizer, {})
        key = (tuple(added), frozenset(tags), ordinary_ends)
        if key not in known:
            known[key] = cls(tokenizer, tags, ordinary_ends)
        return known[key]

    def decode(self, ids: Iterable[int]) -> bytes:
        """The bytes that `ids` spell. An id outside the vocabulary spells nothing."""
        return b"".join([self.pieces[i] for i in ids if 0 <= i < self.size])

    def as_tokenized(self, text: str) -> str:
        """`text` as the model sees it. Some tokenizers put a space after every added token."""
        return self._spaced.sub(r"\g<0> ", text) if self._spaced else text

    def encode(self, data: bytes) -> list[int]:
        """The tokenizer's own split of `data` in mid-sequence, with no control token.

        The ids always spell exactly `data`, even where it is cut inside a character.
        """
        encoding = self._encoder.encode(data.decode(errors="ignore"), add_special_tokens=False)
        return self._exact(encoding.ids, data)

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        """`encode` for many texts at once."""
        encodings = self._encoder.encode_batch_fast(texts, add_special_tokens=False)
        splits = [encoding.ids for encoding in encodings]
        together = list(chain.from_iterable(splits))
        data = "".join(texts).encode()
        if self._renumber.keys().isdisjoint(together) and self._spells(together, data):
            return splits
        return [self._exact(ids, text.encode()) for ids, text in zip(splits, texts, strict=True)]

    def _spells(self, ids: list[int], data: bytes) -> bool:
        return self.control.isdisjoint(ids) and b"".join(map(self.pieces.__getitem__, ids)) == data

    def _exact(self, ids: list[int], data: bytes) -> list[int]:
        if not self._renumber.keys().isdisjoint(ids):
            ids = [self._renumber.get(i, i) for i in ids]
        if self._spells(ids, data):
            return ids
        # Keep the tokens that do match, and spell the bytes between them one by one.
        exact, at = [], 0
        for token in ids:
            piece = self.pieces[token]
            found = data.find(piece, at, at + len(piece) + 8)
            if found >= 0 and token not in self.control:
                exact += [*self._bytewise(data[at:found]), token]
                at = found + len(piece)
        return exact + self._bytewise(data[at:])

    def _bytewise(self, data: bytes) -> list[int]:
        try:
            return [self.byte_tokens[byte] for byte in data]
        except KeyError:
            raise MaskingError(
                f"This tokenizer has no tokens for {data.decode(errors='replace')!r}. "
                "Use one that is byte-level or has byte fallback."
            ) from None


def once_per_vocabulary(build: Callable[[Vocabulary], _T]) -> Callable[[Vocabulary], _T]:
    """Cache what `build` returns, for as long as its vocabulary lives."""
    built: WeakKeyDictionary[Vocabulary, _T] = WeakKeyDictionary()
    lock = Lock()

    def cached(vocabulary: Vocabulary) -> _T:
        with lock:
            if vocabulary not in built:
                built[vocabulary] = build(vocabulary)
            return built[vocabulary]

    return cached


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    """The length of the common prefix of two sequences of ids, bytes or characters."""
    length = min(len(a), len(b))
    a, b = (a, b[:length]) if len(a) == length else (a[:length], b)
    if a == b:
        return length
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=True)) if x != y), length)


def common_start(a: _Sequence, b: _Sequence) -> _Sequence:
    return a[: shared_length(a, b)]


def end_ids(
    tokenizer: PreTrainedTokenizerBase, ends: Iterable[str], extra: int | Iterable[int] | None
) -> list[int]:
    """The ids that end a turn: the template's `ends`, the tokenizer's, then the caller's."""
    given = [] if extra is None else list(extra) if isinstance(extra, Iterable) else [extra]
    backend = tokenizer.backend_tokenizer
    size = max(len(tokenizer) - 1, *backend.get_added_tokens_decoder()) + 1  # Ids can have holes.
    for token in given:
        if not isinstance(token, Integral) or not 0 <= int(token) < size:
            raise MaskingError(f"eos_token_id takes ids from 0 to {size - 1}, not {token!r}.")
    every = [*map(backend.token_to_id, ends), tokenizer.eos_token_id, *given]
    return list(dict.fromkeys(int(token) for token in every if token is not None))


def markup_tokens(tokenizer: PreTrainedTokenizerBase) -> frozenset[str]:
    """The added tokens that could be markers: the special ones, and all others but words."""
    texts = (token.content for token in _added_tokens(tokenizer).values() if _is_markup(token))
    return frozenset(text for text in texts if not _BYTE_TOKEN.fullmatch(text))


def _is_markup(token: AddedToken) -> bool:
    return bool(token.special or _MARKUP.fullmatch(token.content))


def _added_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[int, AddedToken]:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise MaskingError(
            f"{type(tokenizer).__name__} is not a tokenizer backed by the `tokenizers` "
            "library. Load one with transformers.AutoTokenizer.from_pretrained(name)."
        )
    added: dict[int, AddedToken] = tokenizer.backend_tokenizer.get_added_tokens_decoder()
    return added


def pipeline_steps(component: Any) -> list[dict[str, Any]]:
    """The settings of a normalizer, pre-tokenizer or decoder, with sequences flattened."""

    def flatten(step: dict[str, Any]) -> list[dict[str, Any]]:
        if step["type"] != "Sequence":
            return [step]
        (inner,) = (value for value in step.values() if isinstance(value, list))
        return [leaf for child in inner for leaf in flatten(child)]

    return [] if component is None else flatten(json.loads(component.__getstate__()))


def _pieces(backend: Tokenizer) -> list[bytes]:
    parts = (backend.normalizer, backend.pre_tokenizer, backend.decoder)
    kinds = {step["type"] for part in parts for step in pipeline_steps(part)}
    if "ByteLevel" in kinds:
        spell = _spell_byte_level
    elif kinds & {"Metaspace", "ByteFallback", "Replace"}:
        spell = _spell_sentencepiece
    else:
        raise MaskingError(
            "This tokenizer's tokens can't be mapped to bytes, so it can't write exact JSON. "
            "Use a model with a byte-level or SentencePiece-style tokenizer."
        )
    tokens = [*map(backend.model.id_to_token, range(backend.get_vocab_size(False)))]
    if None in tokens:  # The ids have holes. Otherwise this slower way isn't needed.
        by_id = {i: token for token, i in backend.get_vocab(with_added_tokens=False).items()}
        tokens = [by_id.get(i, "") for i in range(max(by_id) + 1)]
    added = backend.get_added_tokens_decoder()
    pieces = [*map(spell, tokens)] + [b""] * (max(added, default=0) + 1 - len(tokens))
    for i, extra in added.items():
        is_byte = spell is _spell_sentencepiece and _BYTE_TOKEN.fullmatch(extra.content)
        pieces[i] = spell(extra.content) if is_byte else extra.content.encode()
    return pieces


# Byte-level BPE shows each byte that isn't printable as the next code point from 256 on.
_HIDDEN_BYTES = [*range(33), *range(127, 161), 173]
_UNHIDE = [*range(256), *_HIDDEN_BYTES]


def _spell_byte_level(token: str) -> bytes:
    return token.translate(_UNHIDE).encode("latin-1", errors="ignore")


def _spell_sentencepiece(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()


def _found_anywhere(backend: Tokenizer) -> dict[str, int]:
    """The added tokens that the tokenizer picks out wherever they stand.

    A normalizer that prepends a space does so to a normalized token too. That one is then only
    found after a space, where no template puts a tag.
    """
    prepends = any(step["type"] == "Prepend" for step in pipeline_steps(backend.normalizer))
    added = backend.get_added_tokens_decoder().items()
    return {token.content: i for i, token in added if not (prepends and token.normalized)}


def _followed_by_space(backend: Tokenizer) -> re.Pattern[str] | None:
    """Matches each added token after which the tokenizer inserts a space, if it does that."""
    steps = pipeline_steps(backend.normalizer) + pipeline_steps(backend.pre_tokenizer)
    if not any(
        step["type"] == "Prepend"
        or step.get("prepend_scheme") == "always"
        or (step["type"] == "ByteLevel" and step["add_prefix_space"])
        for step in steps
    ):
        return None
    added = "|".join(map(re.escape, _found_anywhere(backend)))
    return re.compile(f"(?:{added})(?! |{added}|\\Z)")


def _verbatim_encoder(backend: Tokenizer) -> Tokenizer:
    """The same model and splitting, but nothing that adds a space or rewrites a character."""
    normalizers = [s for s in pipeline_steps(backend.normalizer) if s.get("content") == "▁"]
    splitters = pipeline_steps(backend.pre_tokenizer)
    for step in splitters:
        if step["type"] == "Metaspace":
            step["prepend_scheme"] = "never"
        if step["type"] == "ByteLevel":
            step["add_prefix_space"] = False
    return bare_tokenizer(backend, normalizers, splitters)


def bare_tokenizer(backend: Tokenizer, normalizers: list[Any], splitters: list[Any]) -> Tokenizer:
    """A tokenizer with `backend`'s model and these steps, and with no added tokens."""
    settings = {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "model": {"type": "BPE", "vocab": {}, "merges": []},
    }
    encoder = Tokenizer.from_str(json.dumps(settings))
    encoder.model = backend.model
    return encoder
