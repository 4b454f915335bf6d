"""Tiny GGUF files, one for each kind of cache that llama.cpp has."""

import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np

from tests.support import TEMPLATE_WITH_EMPTY_THINK, tokenizer

WIDTH, HEADS, INNER, POSITIONS = 32, 2, 48, 8192
_FOLDER = TemporaryDirectory()

_SQUARE = (WIDTH, WIDTH)
_ATTENTION = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), _SQUARE)
_FEED = {"ffn_gate": (INNER, WIDTH), "ffn_up": (INNER, WIDTH), "ffn_down": (WIDTH, INNER)}
_NORMS = dict.fromkeys(("attn_norm", "ffn_norm"), (WIDTH,))
_OLMO_NORMS = ("attn_q_norm", "attn_k_norm", "post_attention_norm", "post_ffw_norm")
_HEAD_NORMS = dict.fromkeys(("attn_q_norm", "attn_k_norm"), (WIDTH // HEADS,))
_CONVOLUTION = {
    "shortconv.conv": (WIDTH, 3),
    "shortconv.in_proj": (3 * WIDTH, WIDTH),
    "shortconv.out_proj": _SQUARE,
}
_GPT2 = {"attn_qkv": (3 * WIDTH, WIDTH), "attn_output": _SQUARE, **_NORMS}
# For each kind: the architecture, its own metadata, and the shapes of each layer's tensors.
_KINDS = {
    "full": ("qwen2", {}, [_ATTENTION | _FEED | _NORMS] * 2),
    "one_layer": ("qwen2", {}, [_ATTENTION | _FEED | _NORMS]),
    "sliding": (
        "olmo2",
        {"attention.sliding_window": 24, "attention.sliding_window_pattern": 2},
        [_ATTENTION | _FEED | dict.fromkeys(_OLMO_NORMS, (WIDTH,))] * 2,
    ),
    "hybrid": (
        "lfm2",
        {"shortconv.l_cache": 3, "attention.head_count_kv": [0, HEADS]},
        [_CONVOLUTION | _FEED | _NORMS, _ATTENTION | _HEAD_NORMS | _FEED | _NORMS],
    ),
    "learned": ("gpt2", {}, [_GPT2 | {"ffn_up": (INNER, WIDTH), "ffn_down": (WIDTH, INNER)}]),
    "scaled": (
        "mistral3",
        {"attention.temperature_scale": 0.1, "rope.scaling.original_context_length": 4096},
        [_ATTENTION | _FEED | _NORMS],
    ),
}


def weights(kind="full", seed=0, tok=None):
    """Random tensors by their GGUF names. A "full" model is fond of closing things."""
    tok, rng = tok or tokenizer("bytes"), np.random.default_rng(seed)
    architecture, _, layers = _KINDS[kind]
    last_norm = "token_embd_norm" if architecture == "lfm2" else "output_norm"
    shapes = {"token_embd": (len(tok), WIDTH), "output": (len(tok), WIDTH), last_norm: (WIDTH,)}
    shapes |= {f"blk.{n}.{name}": s for n, layer in enumerate(layers) for name, s in layer.items()}
    tensors = {
        f"{name}.weight": rng.normal(0, 0.3, shape) if shape[1:] else np.ones(shape)
        for name, shape in shapes.items()
    }
    if architecture == "gpt2":
        biased = [name for name in shapes if name not in ("token_embd", "output")]
        tensors |= {f"{name}.bias": np.zeros(shapes[name][0]) for name in biased}
        tensors["position_embd.weight"] = rng.normal(0, 0.3, (POSITIONS, WIDTH))
    if architecture == "qwen2":
        tensors["output.bias"] = np.zeros(len(tok))
        tensors["output.bias"][[*tok.convert_tokens_to_ids(list('"}]')), tok.eos_token_id]] = 2.5
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items()}


def write(path, kind="full", seed=0, tok=None, tensors=None, **metadata):
    """`metadata` has keys such as "tokenizer.ggml.pre". One set to None is left out."""
    tok = tok or tokenizer("bytes")
    architecture, own, layers = _KINDS[kind]
    sizes = {
        "context_length": POSITIONS,
        "embedding_length": WIDTH,
        "block_count": len(layers),
        "feed_forward_length": INNER,
        "attention.head_count": HEADS,
        "attention.head_count_kv": HEADS,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.layer_norm_epsilon": 1e-6,
    }
    values = {f"{architecture}.{key}": value for key, value in (sizes | own).items()}
    writer = gguf.GGUFWriter(path, metadata.pop("architecture", architecture))
    add = {
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
        bool: writer.add_bool,
    }
    for key, value in (values | _vocabulary(tok) | metadata).items():
        if value is not None:
            add[type(value)](key, value)
    for name, tensor in (weights(kind, seed, tok) if tensors is None else tensors).items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@cache
def file_of(kind="full", seed=0):
    return write(Path(_FOLDER.name) / f"{kind}-{seed}.gguf", kind, seed)


def _vocabulary(tok):
    added = tok.added_tokens_decoder
    kinds = {i: "CONTROL" if token.special else "USER_DEFINED" for i, token in added.items()}
    merges = json.loads(tok.backend_tokenizer.to_str())["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tok.convert_ids_to_tokens(list(range(len(tok)))),
        "tokenizer.ggml.token_type": [
            gguf.TokenType[kinds.get(i, "NORMAL")].value for i in range(len(tok))
        ],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
        "tokenizer.ggml.eos_token_id": tok.eos_token_id,
        "tokenizer.ggml.padding_token_id": tok.pad_token_id,
        "tokenizer.chat_template": TEMPLATE_WITH_EMPTY_THINK,
    }
