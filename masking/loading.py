"""Loading large libraries and tables with less waiting."""

import gc
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes many objects and keeps nearly all, as importing torch does.

    The collector would walk all of them again each time that their number has grown by a quarter.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > 10_000 and not gc.get_freeze_count():
            gc.freeze()  # These two make the new objects old, and walk none of them.
            gc.unfreeze()
        gc.enable()


@contextmanager
def importing(module: str) -> Iterator[None]:
    """Import a module on another core during a block that waits for C, and so needs no GIL."""
    with collector_paused(), ThreadPoolExecutor(1) as pool:
        imported = pool.submit(import_module, module)
        yield
        imported.result()
