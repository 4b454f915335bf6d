"""Loading large libraries and tables without waiting for the garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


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
