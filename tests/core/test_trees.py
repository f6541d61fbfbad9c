import jax
import numpy as np
import pytest

from fedjax_value.core import trees
from tests.toys import close


@pytest.mark.parametrize("block", [1, 20, 1000])
@pytest.mark.slow
def test_products_by_blocks_of_columns_equal_the_whole(block, monkeypatch):
    monkeypatch.setattr(trees, "_BLOCK", block)
    rng = np.random.default_rng(block)
    a, b, c = (rng.normal(size=shape).astype("f4") for shape in [(4, 14), (14,), (3, 14)])
    close(trees.products([a, b], [c], 2.0), np.vstack([a, b]) @ c.T / 4)
    for recipe in (rng.normal(size=(count, 5)).astype("f4") for count in (2, 4)):
        close(trees.combined(recipe, [a, b]), recipe @ np.vstack([a, b]))
    close(trees.gram({"a": a.reshape(4, 2, 7), "none": np.zeros((4, 0))}), a @ a.T)


def test_rows_at_the_ends_of_the_range():
    top = np.finfo("f4").max
    rows = np.array([[top] * 3, [-top, 0, 1], [0] * 3, [np.inf, -np.inf, 0], [0, np.inf, 0]], "f4")
    stack = {"a": np.tile(rows, 1000), "b": np.array([0, 0, np.nan, 0, 0], "f4")}
    assert jax.jit(trees.finite_rows)(stack).tolist() == [True, True, False, False, False]
    assert trees.row_maxima(rows).tolist() == [top, top, 0, np.inf, np.inf]
