"""What a user can pass as `model`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

from masking.backends.remote.server import Server
from masking.backends.remote.session import Remote
from masking.backends.session import Backend

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from masking.backends.transformers.backend import Local

Model: TypeAlias = "PreTrainedModel | Local | Server"


def as_backend(model: Model, tokenizer: Any) -> Backend:
    """The only place that asks which kind a model is. Only a local one imports torch."""
    if isinstance(model, Server):
        return Remote(model._client)
    from masking.backends.transformers.backend import Transformers

    return Transformers(model, tokenizer)
