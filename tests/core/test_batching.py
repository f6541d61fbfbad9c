import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import fedjax_value as fv
from fedjax_value.core.batching import batched_map, map_rows
from tests.toys import close

X = np.random.default_rng(0).normal(size=(7, 3)).astype("f4")


def squares(scale, row):
    return {"sum": scale * (row**2).sum(), "row": row}


@pytest.mark.parametrize("mode, workers", [("vmap", None), ("cpu", 1), ("cpu", 3)])
@pytest.mark.parametrize("chunk", [None, 1, 3])
def test_every_layout_gives_the_loop_s_result_and_skips_free_items(mode, workers, chunk):
    execution = fv.Execution(mode, chunk, workers=workers)
    cost = jnp.array([3, 0, 9, 1, 0, 2, 5])
    result = batched_map(Partial(squares, 2.0), X, execution, prepare=jnp.negative, cost=cost)
    close(result, {"sum": 2 * (X**2).sum(1) * (cost > 0), "row": -X * (cost > 0)[:, None]})


def test_a_function_may_close_over_a_traced_value():
    totals = jax.vmap(lambda a: batched_map(lambda row: a * row.sum(), X))(jnp.array([1.0, 2]))
    close(totals, np.outer([1, 2], X.sum(1)))
    close(jax.grad(lambda a: batched_map(lambda row: a * row.sum(), X).sum())(1.0), X.sum())


@pytest.mark.parametrize("rows", [1, 2, 5, 100])
def test_rows_need_not_divide(rows):
    close(map_rows(lambda x: x["a"] * 2, {"a": jnp.asarray(X)}, fv.Execution(rows=rows)), 2 * X)


def test_the_chunk_keeps_xla_s_own_memory_count_within_the_budget():
    def heavy(row):
        return jnp.sort(jnp.outer(row, row), axis=1)[:, 7].sum()

    def peak(budget):
        program = jax.jit(lambda x: batched_map(heavy, x, fv.Execution("vmap", memory=budget)))
        return program.lower(jnp.ones((512, 100))).compile().memory_analysis().temp_size_in_bytes

    assert peak(8_000_000) < 1_000_000 < 8_000_000 < peak(10**10)


def test_bad_options_are_named():
    with pytest.raises(fv.InputError, match="mode must be"):
        fv.Execution("gpu")
    with pytest.raises(fv.InputError, match="chunk must be"):
        fv.Execution(chunk=0)
