"""What every reader of files shares: limits on size, one-line errors, and a folder's contents."""

import contextlib
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedjax_value.core.checks import InputError

MAX_BYTES, MAX_TABLE_BYTES = 8 * 2**30, 4 * 2**30
MAX_EXPANSION = 256
"""A large data set may take so many times its files' size in memory."""
SMALL_BYTES = 2**28
"""Arrays or images that take no more than this may expand by any ratio."""

TEXT_CELL = 12
"""What a table's cell of text costs beyond one with a number, in bytes of a `TableLimit`."""
# What systems and writers of tables leave beside the data.
_MARKERS = ("_SUCCESS", "_metadata", "_common_metadata", "__MACOSX", "Thumbs.db", "desktop.ini")


def check_size(source: object, size: int) -> None:
    """Refuse `size` bytes of samples, before they are allocated, if that is over the limit."""
    if size > MAX_BYTES:
        raise InputError(
            f"{source} claims {size / 2**30:.3g} GiB of samples, over the limit of "
            f"{MAX_BYTES / 2**30:g} GiB: if it is not corrupt, save a subset as .npz"
        )


def check_expansion(source: object, size: int, packed: int, small: int = 0) -> None:
    """Refuse `packed` bytes that would take `size` in memory, unless that is `small` or usual."""
    if size > max(small or SMALL_BYTES, MAX_EXPANSION * packed):
        raise InputError(
            f"{source} expands to over {MAX_EXPANSION} times its size: if it really "
            "holds that much, save it uncompressed, and a table as CSV"
        )


class TableLimit:
    """What a table may grow to as it is read, so that a small file cannot fill the memory.

    The costs stand for time too: 1 MB that spends all it may is read in under 10 s.
    """

    SMALL = 2**26

    def __init__(self, path: Path, packed: int) -> None:
        self.path, self.packed, self.size, self.spent = path, packed, 0, 0
        self.spend()

    def spend(
        self, text: int = 0, cells: int = 0, rows: int = 0, columns: int = 0, other: int = 0
    ) -> None:
        """Count what is about to be made, with `text` and `other` in bytes. Raise if too much."""
        self.size += max(text, 8 * cells)
        self.spent += text + 8 * cells + 160 * rows + 4096 * columns + other
        if max(self.size, self.packed) > MAX_TABLE_BYTES:
            limit = MAX_TABLE_BYTES >> 30
            raise InputError(f"{self.path} is over the limit of {limit} GiB for a table")
        check_expansion(self.path, self.spent, self.packed, self.SMALL)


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


def visible(folder: Path, *, numbered: bool = False) -> list[Path]:
    """A folder's contents without hidden files, sorted by name, or if `numbered`, `by_number`."""
    if not folder.is_dir():
        raise InputError(f"no such folder: {folder}")
    # Excel marks a file that is open by another, whose name begins with ~$.
    names = {path.name for path in folder.iterdir() if not path.name.startswith((".", "~$"))}
    names = sorted(names.difference(_MARKERS), key=by_number if numbered else None)
    return [folder / name for name in names]


def by_number(name: str) -> tuple[list[Any], str]:
    """A key to sort by, under which round_2 comes before round_10."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if odd % 2 else part for odd, part in enumerate(parts)], name
