import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedjax_value.training.local import shuffled


@jax.jit
def first_places(size, seed, epoch):
    return shuffled(jnp.minimum(jnp.arange(300), size - 1), size, seed, epoch, False)


@given(size=st.integers(1, 300), seed=st.integers(0, 2**32 - 1), epoch=st.integers(0, 9))
def test_it_is_a_permutation(size, seed, epoch):
    assert sorted(np.asarray(first_places(size, np.uint32(seed), epoch))[:size]) == [*range(size)]


def test_every_order_is_as_likely():
    orders = jax.vmap(first_places, (None, None, 0))(4, np.uint32(5), jnp.arange(6000))[:, :4]
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 24 and stats.chisquare(counts).pvalue > 0.001


def test_neighbours_are_scattered_over_a_large_client():
    assert stats.kstest(first_places(10**6, np.uint32(1), 0) / 10**6, "uniform").pvalue > 0.001
