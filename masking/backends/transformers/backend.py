"""The backend of a transformers model."""

from collections.abc import Mapping
from typing import Any

from masking.backends.local import LocalBackend
from masking.backends.transformers.cache import KVCache, language_model
from masking.backends.transformers.delegate import Delegate
from masking.backends.transformers.settings import Settings
from masking.decoding.loop import Decoder, Loop


class Transformers(LocalBackend):
    """Each call runs in our own loop if that honours its options, and else in `model.generate`."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        config = language_model(model).config.get_text_config()
        self.model, self.tokenizer = model, tokenizer
        self.window = getattr(config, "max_position_embeddings", None)

    def runner(self) -> KVCache:
        return KVCache(self.model)

    def decoder(self, keywords: Mapping[str, Any]) -> Decoder:
        settings = Settings(self.model, keywords)
        return Loop(settings.options) if settings.fast else Delegate(settings, self.tokenizer)
