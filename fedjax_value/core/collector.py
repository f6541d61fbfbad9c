"""Keep Python's garbage collector off the many lasting objects that imports make.

Left alone, it adds half a second to importing JAX, Flax and pandas.
"""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """No collections meanwhile. The collector is then left as it was found."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
