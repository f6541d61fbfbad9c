import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedjax_value as fv
from tests.toys import KEY

TEN_CLASSES = np.arange(60_000) % 10


@given(
    counts=st.lists(st.integers(1, 40), min_size=3, max_size=3),
    clients=st.integers(1, 12),
    concentration=st.sampled_from([1e-9, 0.1, 1, 1e9]),
    seed=st.integers(0, 99),
)
def test_parts_are_disjoint_cover_everything_and_are_large_enough(
    counts, clients, concentration, seed
):
    labels = np.repeat([3, 7, 100], counts)
    least = len(labels) // clients
    parts = fv.dirichlet_partition(jax.random.key(seed), labels, clients, concentration, least)
    assert len(parts) == clients and min(map(len, parts)) >= least
    assert sorted(np.concatenate(parts)) == list(range(len(labels)))


def test_a_minimum_that_redrawing_would_never_meet():
    sizes = list(map(len, fv.dirichlet_partition(KEY, TEN_CLASSES, 100, 0.1, min_size=160)))
    assert min(sizes) == 160 and sum(sizes) == 60_000 and max(sizes) > 1200


@pytest.mark.parametrize("gamma", [0.1, 1, 10])
def test_shares_have_the_dirichlet_s_variance(gamma):
    labels = np.arange(100_000) % 200
    parts = fv.dirichlet_partition(KEY, labels, 10, gamma)
    shares = np.array([np.bincount(labels[part], minlength=200) for part in parts]) / 500
    assert shares.var() == pytest.approx(0.1 * 0.9 / (10 * gamma + 1), rel=0.1)


@pytest.mark.slow
def test_another_process_draws_the_same_split():
    code = "fv.dirichlet_partition(jax.random.key(0), [3, 7, 100] * 9, 4, 0.5)"
    other = subprocess.check_output(
        [sys.executable, "-c", f"import jax, fedjax_value as fv; print({code})"],
        text=True,
        env=os.environ | {"PYTHONHASHSEED": "1"},
    )
    assert other.strip() == str(eval(code))


def test_two_shards_give_at_most_two_classes():
    parts = fv.shard_partition(KEY, TEN_CLASSES, 100)
    assert {len(part) for part in parts} == {600}
    assert max(len(set(TEN_CLASSES[part])) for part in parts) == 2
    assert len(np.unique(np.concatenate(parts))) == 60_000


@pytest.mark.parametrize(
    "labels, clients, gamma, message",
    [
        ([0, 1, 1], 4, 1, "need 4 samples, but there are 3"),
        ([0, 1, 1], 0, 1, "num_clients"),
        ([0, 1, 1], 2, 0, "concentration"),
        (np.eye(3), 2, 1, "one-hot"),
        ([0, np.nan, 1], 2, 1, "NaN"),
    ],
)
def test_impossible_partitions(labels, clients, gamma, message):
    with pytest.raises(fv.InputError, match=message):
        fv.dirichlet_partition(KEY, labels, clients, gamma)


@pytest.mark.parametrize("kind", [float, int])
def test_a_continuous_target_is_skewed_by_quantile(kind):
    y = (1e6 * np.random.default_rng(0).normal(size=2000)).astype(kind)
    skewed, even = (
        np.std([y[part].mean() for part in fv.dirichlet_partition(KEY, y, 10, concentration)])
        for concentration in (0.01, 100)
    )
    assert skewed > 5 * even
