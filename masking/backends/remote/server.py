"""A model behind vLLM or SGLang."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from masking.backends.remote.client import Client
from masking.backends.remote.engine import RemoteEngine
from masking.backends.remote.fields import check_extra_body, check_options, check_salt
from masking.backends.remote.identity import Sample
from masking.backends.remote.transport import Transport
from masking.engine.core import Backend, MaskParts
from masking.engine.options import Options
from masking.errors import Fixed, MaskingError, check_count

_MAX_RUNNING = 64


class Server(Backend, Fixed):
    """A model behind vLLM or SGLang. It goes wherever `generate` or `Conversation` takes a model.

    Any number of threads and conversations can share one.

    Args:
        base_url: such as "http://localhost:8000", with or without "/v1".
        model: the name that the server knows the model by.
        api_key: by default, the environment's MASKING_API_KEY, unless the URL has a login.
        cache_salt: only requests with the same salt share the server's prefix cache.
        timeout: the longest silence to put up with, in seconds.
        retries: how often to try again after a timeout, a 429, a 5xx or a dropped stream.
        extra_body: more fields for every completion request, such as {"priority": 1}.
    """

    prefills_calls = False  # A structural tag can't be entered in the middle of a call.

    def __init__(
        self,
        base_url: str,
        model: str,
        *,
        api_key: str | None = None,
        cache_salt: str | None = None,
        timeout: float = 300.0,
        retries: int = 3,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(model, str) or not model:
            raise MaskingError(
                "model must be a string: the name that the server's /v1/models lists."
            )
        if not isinstance(timeout, int | float) or not 0 < timeout < 1e9:
            raise MaskingError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
        check_count("retries", retries, 0)
        self.window = None
        defaults = check_extra_body(extra_body) | check_salt(cache_salt)
        self._client = Client(Transport(base_url, api_key, timeout, retries), model, defaults)

    @property
    def name(self) -> str:
        return self._client.model

    def check(self, options: Options) -> None:
        check_options(options)

    def accept(self, mask: MaskParts) -> None:
        vars(self)["window"] = self._client.verify(Sample(*mask.chat.fingerprint, mask.vocabulary))

    def engine(self, *, max_running: int | None = None, short_steps: bool = False) -> RemoteEngine:
        return RemoteEngine(self._client, max_running or _MAX_RUNNING)

    def close(self) -> None:
        """Close the connections. Leaving a `with` block does this too."""
        self._client.transport.close()

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return repr(self._client)

    def __reduce__(self) -> Any:
        raise MaskingError(
            f"{self!r} can't be pickled or copied, as it may hold a key. Make another."
        )
