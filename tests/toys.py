"""Tiny models and federations, and slow NumPy references for them."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

import fedjax_value as fv

KEY = jax.random.key(0)
FEATURES, CLASSES = 4, 3


def linear(params, x):
    return x @ params["w"] + params["b"]


def network(params, x):
    return jnp.tanh(x @ params["u"]) @ params["w"] + params["b"]


def model(seed=0, hidden=False):
    rng = np.random.default_rng(seed)
    shapes = {"w": (FEATURES, CLASSES), "b": (CLASSES,)}
    if hidden:
        shapes["u"] = (FEATURES, FEATURES)
    return {name: 0.4 * rng.normal(size=shape).astype("f4") for name, shape in shapes.items()}


def samples(count, seed=0):
    rng = np.random.default_rng([seed, 1])
    y = rng.integers(CLASSES, size=count).astype("i4")
    return (rng.normal(size=(count, FEATURES)) + 1.5 * np.eye(FEATURES)[y]).astype("f4"), y


def federation(sizes, ids=None):
    return fv.Clients.from_arrays([samples(n, seed) for seed, n in enumerate(sizes)], ids)


VALIDATION = samples(37, seed=99)


def round_parts(count, seed=0, scale=0.3):
    """Parameters, updates and sizes for `network`."""
    rng, params = np.random.default_rng([seed, 2]), model(seed, hidden=True)
    updates = {
        k: scale * rng.normal(size=(count, *p.shape)).astype("f4") for k, p in params.items()
    }
    return params, updates, rng.integers(5, 50, count)


def round_game(params, updates, sizes, **options):
    options.setdefault("metric", fv.negative_loss)
    return fv.RoundGame(network, params, updates, sizes, VALIDATION, **options)


def numpy_outputs(params, updates, weights):
    p = {k: params[k] + np.tensordot(np.asarray(weights, float), updates[k], 1) for k in params}
    return np.tanh(VALIDATION[0] @ p["u"]) @ p["w"] + p["b"]


def numpy_value(params, updates, sizes, members):
    """v(S) under `negative_loss`, in float64."""
    members = list(members)
    shares = np.asarray(sizes, float)[members] / max(np.asarray(sizes, float)[members].sum(), 1)
    z = numpy_outputs(params, {k: u[members] for k, u in updates.items()}, shares)
    return (z[np.arange(len(z)), VALIDATION[1]] - np.logaddexp.reduce(z, axis=1)).mean()


def brute_shapley(value, count):
    """The mean marginal contribution over every order of arrival."""
    table = {
        frozenset(s): value(s)
        for size in range(count + 1)
        for s in itertools.combinations(range(count), size)
    }
    totals = np.zeros(count)
    for order in itertools.permutations(range(count)):
        for place, player in enumerate(order):
            totals[player] += table[frozenset(order[: place + 1])] - table[frozenset(order[:place])]
    return totals / math.factorial(count)


def flat(tree):
    return np.concatenate([np.ravel(np.asarray(leaf, float)) for leaf in jax.tree.leaves(tree)])


def close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(flat(actual), flat(expected), atol=tolerance, rtol=tolerance)
