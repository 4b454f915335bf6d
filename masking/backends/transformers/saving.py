"""What the disk cache needs of a transformers model: its identity, and its cache as tensors."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from masking.errors import MaskingError

_SAMPLES = 1024  # Of each tensor's values.
_SCALARS = (bool, int, float, str, type(None))
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def identity(model: Any, core: Any) -> str:
    """It covers every weight, since a name says nothing about fine-tuning or adapters."""
    digest = hashlib.sha256(f"{transformers.__version__} {core.config.to_json_string()}".encode())
    for name, module in model.named_modules():
        # Such as an adapter's scale, and whether it is on.
        settings = {key: value for key, value in vars(module).items() if _is_setting(value)}
        digest.update(f"{name} {type(module).__name__} {sorted(settings.items())}".encode())
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        try:
            digest.update(f"{name} {_summary(tensor)}".encode())
        except (RuntimeError, KeyError) as error:
            raise MaskingError(
                f"cache_dir has to tell models apart by their weights, and can't read {name}, "
                "which may be offloaded or packed. Leave cache_dir out."
            ) from error
    return digest.hexdigest()


def dump_layers(layers: list[Any]) -> dict[str, torch.Tensor] | None:
    """The layers' tensors, and the rest of their attributes as JSON. None if one is neither."""
    tensors: dict[str, torch.Tensor] = {}

    def pack(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            name = str(len(tensors))
            tensors[name] = value.to("cpu", memory_format=torch.contiguous_format, copy=True)
            return {"tensor": [name, str(value.device)]}
        if isinstance(value, torch.device | torch.dtype):
            return {type(value).__name__: str(value).removeprefix("torch.")}
        if type(value) is dict:
            return {"dict": [[key, pack(item)] for key, item in value.items()]}
        return [pack(item) for item in value] if type(value) is list else _scalar(value)

    try:
        layout = json.dumps([pack(vars(layer)) for layer in layers])
    except TypeError:
        return None
    return {**tensors, "layout": torch.tensor(list(layout.encode()), dtype=torch.uint8)}


def load_layers(layers: list[Any], tensors: Mapping[str, torch.Tensor]) -> None:
    """Fill empty layers with what `dump_layers` gave."""

    def unpack(value: Any) -> Any:
        match value:
            case {"tensor": [name, device]}:
                return tensors[name].to(device, copy=True)  # Not a view of the file.
            case {"device": name}:
                return torch.device(name)
            case {"dtype": name}:
                return getattr(torch, name)
            case {"dict": items}:
                return {key: unpack(item) for key, item in items}
        return [unpack(item) for item in value] if isinstance(value, list) else value

    layout = json.loads(bytes(tensors["layout"].tolist()))
    for layer, attributes in zip(layers, layout, strict=True):
        vars(layer).update(unpack(attributes))


def _summary(tensor: torch.Tensor) -> list[object]:
    """An exact sum of the bits, which its device adds up quickly, and a sample for the order."""
    words = tensor.detach().flatten().view(_WORDS[tensor.element_size()])
    total = words.sum(dtype=words.dtype).item()  # It wraps around, and so needs no wider copy.
    sample = words[:: len(words) // _SAMPLES + 1].tolist()
    return [tensor.dtype, tensor.device, list(tensor.shape), total, sample]


def _is_setting(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value
    return all(
        isinstance(v, _SCALARS) for v in (items if isinstance(value, dict | list) else [value])
    )


def _scalar(value: Any) -> Any:
    if not isinstance(value, _SCALARS):
        raise TypeError
    return value
