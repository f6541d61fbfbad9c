"""What every reader shares: the size limit, and one-line messages for damaged files."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator

from fedjax_value.core.checks import InputError

MAX_BYTES = 8 * 2**30
MAX_EXPANSION = 256
"""A large data set may take so many times its files' size in memory."""

# Where the test samples come from, best first.
TEST_SPLITS = ("test", "validation", "valid", "val")


def check_size(source: object, size: int) -> None:
    """Refuse `size` bytes of samples, before they are allocated, if that is over the limit."""
    if size > MAX_BYTES:
        raise InputError(
            f"{source} claims {size / 2**30:.3g} GiB of samples, over the limit of "
            f"{MAX_BYTES / 2**30:g} GiB: if it is not corrupt, save a subset as .npz"
        )


def check_expansion(source: object, size: int, packed: int, small: int = 2**28) -> None:
    """Refuse `packed` bytes that would take `size` in memory, unless that is `small` or usual."""
    if size > max(small, MAX_EXPANSION * packed):
        raise InputError(
            f"{source} expands to over {MAX_EXPANSION} times its size: if it really "
            "holds that much, save it uncompressed, and a table as CSV"
        )


def first_line(error: BaseException) -> str:
    """The start of another library's message, or the error's type if it has none."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextlib.contextmanager
def reading(source: object, *also: type[Exception]) -> Iterator[None]:
    """Turn what a damaged or unreadable file raises into an `InputError` that names it."""
    try:
        yield
    except InputError as error:
        error.args = (" ".join(str(error).splitlines()),)  # A name in a file may have line breaks.
        raise
    except MemoryError as error:
        raise InputError(f"cannot read {source}: it does not fit in memory") from error
    except (OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile, *also) as error:
        raise InputError(f"cannot read {source}: {first_line(error):.300}") from error


def annotate(name: str, *notes: str) -> str:
    """Add to a data set's name whatever was done to it in loading."""
    return ", ".join(filter(None, (name, *notes)))


def split_note(split: str | None) -> str:
    """Say so if another split stands in for the test split."""
    return "" if split in (None, "test") else f"tested on its {split} split"
