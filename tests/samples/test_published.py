"""Equations 5 to 19 of the paper, in dense float64 NumPy, on softmax regression."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_value as fv
from fedjax_value.core.trees import take
from tests.samples.problems import regression, squared
from tests.toys import KEY, VALIDATION, close, federation, samples

pytestmark = pytest.mark.slow


RATE, ROUNDS, DEPTH, RANK = 0.3, 4, 3, 2
CLIENTS, START = federation([5, 7, 4]), np.random.default_rng(0).normal(size=(4, 3)).astype("f4")
HELD_OUT = [samples(count, 50 + count) for count in (3, 6, 2)]


FED = fv.fedavg(regression, learning_rate=RATE, batch_size=4, local_epochs=2, participation=0.7)


def probabilities(w, x):
    z = x @ w.reshape(4, 3)
    return np.exp(z - np.logaddexp.reduce(z, axis=1, keepdims=True))


def losses(w, x, y):
    return -np.log(probabilities(w, x)[np.arange(len(y)), y])


def gradients(w, x, y):
    return (x[:, :, None] * (probabilities(w, x) - np.eye(3)[y])[:, None]).reshape(len(y), -1)


def hessian(w, x):
    pairs = zip(x, probabilities(w, x), strict=True)
    return np.mean([np.kron(np.outer(a, a), np.diag(p) - np.outer(p, p)) for a, p in pairs], 0)


def transcription(held_out, exact):
    x, y, owners = map(np.asarray, (CLIENTS.x, CLIENTS.y, CLIENTS.owners))
    w, state, batch_of = START.ravel().astype(float), FED.init(START, KEY), jax.jit(FED.local.batch)
    drop, pushes, sketches, after = np.zeros(16), np.zeros((ROUNDS, 16, 12)), [], []
    for t in range(ROUNDS):
        cohort = FED.select(state, CLIENTS)
        tasks, change, sketch = FED.tasks(state, CLIENTS, cohort), 0, []
        for slot, k in enumerate(np.asarray(cohort)):
            alpha, local = float(tasks.size[slot] / tasks.size.sum()), w  # Eq. 6
            *val, weights = held_out(k, y[owners == k])
            for step in range(FED.local.steps(int(tasks.size[slot]))):
                batch = batch_of(CLIENTS, take(tasks, slot), step, None)
                rows = np.asarray(batch.rows)[np.asarray(batch.mask)]
                steps = -RATE / len(rows) * gradients(local, x[rows], y[rows])
                falls = [weights @ (losses(local, *val) - losses(local + s, *val)) for s in steps]
                slopes = -steps @ (weights @ gradients(local, *val))
                drop[rows] += alpha * np.array(falls if exact else slopes)  # Eq. 5 and 7
                pushes[t, rows] += alpha * steps
                local = local + steps.sum(0)
            values, vectors = np.linalg.eigh(hessian(w, x[owners == k]))
            sketch.append((alpha * values[-RANK:], vectors[:, -RANK:]))  # Eq. 14
            change += alpha * (local - w)
        w, state = w + change, FED.step(state, CLIENTS)[0]
        sketches.append(sketch)
        after.append(gradients(w, *VALIDATION).mean(0))

    ripple = np.zeros(16)
    for t in range(ROUNDS):
        last = min(t + DEPTH, ROUNDS)
        seen = np.hstack([u for sketch in sketches[:last] for _, u in sketch])
        q, singular, _ = np.linalg.svd(seen, full_matrices=False)
        q = q[:, singular > 1e-6]  # Eq. 15
        low = np.eye(q.shape[1])
        for s in range(t + 1, last):
            low = low - RATE * sum((q.T @ u * lam) @ u.T @ q for lam, u in sketches[s]) @ low  # 18
            ripple -= pushes[t] @ (after[s] @ q @ low @ q.T)  # Eq. 13 and 19
    return drop, ripple


def shared(client, labels):
    return *VALIDATION, np.full(37, 1 / 37)


def own(client, labels):
    x, y = HELD_OUT[client]
    return x, y, np.full(len(y), 1 / len(y))


def own_mix(client, labels):
    per_class = np.bincount(labels, minlength=3) / len(labels) / np.bincount(VALIDATION[1])
    return *VALIDATION, per_class[VALIDATION[1]]


@pytest.mark.parametrize(
    "held_out, options",
    [
        (shared, {}),
        (shared, {"exact_drop": True}),
        (own_mix, {"validation": "local"}),
        (own, {"validation": "local"}),
    ],
)
def test_against_the_dense_transcription(held_out, options, monkeypatch):
    # As many Lanczos steps as dimensions, so that the sketches are the dense ones.
    monkeypatch.setattr("fedjax_value.samples.published._lanczos_steps", lambda rank: 12)
    if held_out is own:
        options = options | {"held_out": fv.Clients.from_arrays(HELD_OUT[::-1], [2, 1, 0])}
    options = options | {"rounds": ROUNDS, "depth": DEPTH, "rank": RANK, "variant": "published"}
    found = fv.ripple_shapley(FED, START, CLIENTS, VALIDATION, KEY, **options)
    close([found.drop, found.ripple], transcription(held_out, "exact_drop" in options), 1e-4)


def test_the_dummy_axiom_holds_for_published_alone():
    """The last sample's gradient lies along a flat axis, outside the subspace of rank 1."""

    clients = fv.Clients.from_arrays([([[3.0, 0], [2, 0], [0, 0.1]], [1.0, 1, 1])])
    fed = fv.fedavg(regression, learning_rate=0.1, local_epochs=1, loss=squared)
    problem = fed, jnp.zeros(2), clients, ([[1.0, 1]], [2.0]), KEY
    published, corrected = (
        fv.ripple_shapley(*problem, rounds=3, rank=1, subspace=1, variant=variant).ripple
        for variant in ("published", "corrected")
    )
    assert abs(published[2]) < 1e-7 < 1e-3 < min(corrected[2], published[0])
