"""A bound on the work that reading and compiling schemas may take.

The inner loops `spend` steps, each about a microsecond, before they do the work. Steps are counted
and not timed, so that a slow machine takes the same schemas as a fast one.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, ClassVar, TypeVar, cast
from weakref import WeakValueDictionary

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ACTIVE: ContextVar[tuple[Budget, ...]] = ContextVar("budgets", default=())
_CACHES: WeakValueDictionary[int, Any] = WeakValueDictionary()
_KEPT_STEPS = 20_000_000


class Budget:
    """In its `with` block, `spend` raises `error()` once so many steps are spent.

    Budgets nest, and a step counts in each. The outermost one that has run out raises.
    """

    _since_clearing: ClassVar[int] = 0

    def __init__(self, steps: int, error: Callable[[], Exception]) -> None:
        self.steps, self.spent, self.error = steps, 0, error

    def cancel(self) -> None:
        """Have the next step raise. Any thread may call this."""
        self.steps = -1

    def __enter__(self) -> Budget:
        self._token = _ACTIVE.set((*_ACTIVE.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _ACTIVE.reset(self._token)
        if not _ACTIVE.get():
            Budget._since_clearing += self.spent
        if Budget._since_clearing > _KEPT_STEPS:
            Budget._since_clearing = 0
            for reference in _CACHES.valuerefs():  # Other threads may add to it meanwhile.
                if cache := reference():
                    cache.cache_clear()


def spend(steps: int) -> None:
    for budget in _ACTIVE.get():
        budget.spent += steps
        if budget.spent > budget.steps:
            raise budget.error()


def cached(entries: int) -> Callable[[_Function], _Function]:
    """`lru_cache` for results whose size a schema decides.

    A count of entries doesn't bound their memory, but the work that made them does. So all these
    caches are cleared after a fixed amount of it.
    """

    def decorate(function: _Function) -> _Function:
        return cast(_Function, clear_with_schemas(lru_cache(entries)(function)))

    return decorate


def clear_with_schemas(cache: Any) -> Any:
    """Have an `lru_cache` cleared along with those of `cached`, for as long as it lives."""
    _CACHES[id(cache)] = cache
    return cache
