"""Numbers as people write them: with either decimal mark, grouped digits, or a unit."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
"""Such as 1,234: a fraction in some countries, and over a thousand in others."""
DASHES = frozenset([".", "-", "--", "–", "—"])
"""In a column of numbers, these stand for no value."""

_GROUPING = {".": ",'’ \u00a0\u202f", ",": ".'’ \u00a0\u202f"}
_FORMS = {
    mark: re.compile(
        rf"[+−-]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{gaps}]\d{{3}})+)([{mark}]\d*)?([eE][+-]?\d+)?"
    )
    for mark, gaps in _GROUPING.items()
}
_PLAIN = {
    mark: str.maketrans({"−": "-", mark: "."} | dict.fromkeys(gaps))
    for mark, gaps in _GROUPING.items()
}
_UNITS = "%$€£¥"
_MOST_CONSULTED = 2000
_NARROW = {code: code - 0xFEE0 for code in range(0xFF0B, 0xFF1A)}
_DEBIT = re.compile(r"\(({0})\)|({0})-".format(r"[\d.,]+(?:\.\d\d?|,\d\d)"))


def read(cells: Sequence[str], mark: str) -> np.ndarray:
    """The cells' numbers, with NaN for one that is none. A unit that they all have is dropped."""
    if shared := unit(cells):
        cells = [cell.replace(shared, "", 1).strip() for cell in cells]
    form, plain = _FORMS[mark], _PLAIN[mark]
    usual = (cell if form.fullmatch(cell) else _usual(cell) for cell in cells)
    return np.array([float(c.translate(plain)) if form.fullmatch(c) else math.nan for c in usual])


def is_number(cell: str) -> bool:
    """Whether it is one under either mark, with any unit."""
    return any(form.fullmatch(_usual(cell.strip(_UNITS + " \u00a0"))) for form in _FORMS.values())


def unit(cells: Sequence[str] | np.ndarray) -> str:
    """The sign, such as % or $, that every cell has; or ""."""
    return next((sign for sign in _UNITS if all(sign in cell for cell in cells)), "")


def marks(cells: Iterable[str]) -> set[str]:
    """The decimal marks that some cell proves: 21,5 proves a comma, and 1.200 proves nothing."""
    marked = (cell.strip() for cell in cells if "." in cell or "," in cell)
    fits = (
        [mark for mark, form in _FORMS.items() if form.fullmatch(cell)]
        for cell in itertools.islice(marked, _MOST_CONSULTED)
    )
    return {found[0] for found in fits if len(found) == 1}


def _usual(cell: str) -> str:
    """Without full-width digits, and with a sign in front for an accountant's (1.50) or 1.50-."""
    debit = _DEBIT.fullmatch(cell := cell.translate(_NARROW))
    return f"-{debit[1] or debit[2]}" if debit else cell
