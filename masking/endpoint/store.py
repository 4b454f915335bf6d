"""What the server keeps for `previous_response_id` and threads. It is in memory, and bounded."""

import json
from hashlib import blake2b
from threading import Lock
from typing import Any, NamedTuple

from cachetools import LRUCache

MAX_BYTES = 2**26
_MAX_ENTRY = 2**23
_BYTES_PER_ENTRY = 400  # Beside its JSON: the key and the cache's own records.


class Store:
    """JSON values by tenant and id. The least recently used goes first. Threads can share one."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._kept: LRUCache[bytes, str] = LRUCache(
            MAX_BYTES, lambda text: len(text) + _BYTES_PER_ENTRY
        )

    def put(self, tenant: str, id: str, value: Any) -> bool:
        """Whether it is kept. One that would push out most others isn't."""
        if len(text := json.dumps(value)) > _MAX_ENTRY:
            return False
        with self._lock:
            self._kept[_key(tenant, id)] = text
        return True

    def get(self, tenant: str, id: str) -> Any:
        """None if there is no such value, or no longer."""
        with self._lock:
            text = self._kept.get(_key(tenant, id), "null")
        return json.loads(text)


class Caller(NamedTuple):
    """Who sent a request, and where their earlier responses are."""

    tenant: str
    store: Store


def _key(tenant: str, id: str) -> bytes:
    """Of one size, since a tenant may be named by a header of any length."""
    return blake2b(ascii((tenant, id)).encode(), digest_size=32).digest()
