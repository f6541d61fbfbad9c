"""Each form of labels, against NumPy and scikit-learn, from the metrics to training."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn import metrics as sk

import fedjax_value as fv
from fedjax_value.core import labels as core_labels
from fedjax_value.games import mixture
from tests.toys import KEY, brute_shapley, close

RNG = np.random.default_rng(0)
SIZES, SCORES = np.array([30, 20, 10]), (fv.balanced_accuracy, fv.macro_f1, fv.auroc)


def problem(form):
    """Inputs, labels, a linear model and three updates."""
    rng, rows = np.random.default_rng(1), (12, 5) if form == "tokens" else (40,)
    x, true = rng.normal(size=(*rows, 4)), rng.normal(size=(4, 1 if form == "one logit" else 3))
    z = x @ true + rng.normal(size=(*rows, true.shape[1]))
    y = {"one logit": z[:, 0] > 0, "several": z > 0}.get(form, z.argmax(-1)).astype(int)
    if form in ("tokens", "unlabelled"):
        y[rng.random(y.shape) < 0.3] = -100
    updates = np.stack([a * true + 0.2 * rng.normal(size=true.shape) for a in (0.6, 0.3, -0.7)])
    y = y[:, None] if form == "column" else y
    return x.astype("f4"), y, 0.3 * rng.normal(size=true.shape).astype("f4"), updates.astype("f4")


def flat(form, z, y):
    """Plain logits and labels, one row for each label that counts."""
    if form in ("one logit", "several"):
        z = np.stack([0 * z, z], -1)
    z, y = z.reshape(y.size, -1), y.ravel()
    return z[y >= 0], y[y >= 0]


def loss(form, z, y):
    z, y = flat(form, z, y)
    return (np.logaddexp.reduce(z, 1) - z[np.arange(len(y)), y]).mean()


def slope(form, x, y, w, direction):
    ends = [loss(form, x @ (w + step * direction.astype(float)), y) for step in (1e-5, -1e-5)]
    return (ends[0] - ends[1]) / 2e-5


FORMS = ["one logit", "column", "tokens", "several"]


@pytest.mark.slow
@pytest.mark.parametrize("form", [*FORMS, "unlabelled"])
def test_the_metrics(form):
    x, y, w, updates = problem(form)
    z = x @ (w + updates[1])
    found = jax.jit(lambda *a: [m(*a) for m in (fv.accuracy, fv.negative_loss, *SCORES)])(z, y)
    logits, labels = flat(form, z, y)
    guess, p = logits.argmax(1), np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    if form == "several":
        recall = np.mean([*map(sk.balanced_accuracy_score, y.T, z.T > 0)])
        expected = recall, sk.f1_score(y, z > 0, average="macro"), sk.roc_auc_score(y, z)
    else:
        areas = [sk.roc_auc_score(labels == c, p[:, c]) for c in range(p.shape[1])]
        f1 = sk.f1_score(labels, guess, average="macro")
        expected = sk.balanced_accuracy_score(labels, guess), f1, np.mean(areas)
    close(found, [(guess == labels).mean(), -loss(form, z, y), *expected])


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_round_values_gradients_and_training_in_slices_and_under_jit(form):
    x, y, w, updates = problem(form)

    @jax.jit
    def values(y):
        game = fv.RoundGame(apply, w, updates, SIZES, (x, y), execution=fv.Execution(rows=7))
        return fv.exact_shapley(game).values, fv.first_order_values(game).values

    def accuracy(members):
        z = x @ (w + (np.average(updates[[*members]], 0, SIZES[[*members]]) if members else 0))
        z, labels = flat(form, z, y)
        return (z.argmax(1) == labels).mean()

    end = w + np.average(updates, 0, SIZES)
    slopes = [-n / 60 * slope(form, x, y, end, u) for n, u in zip(SIZES, updates, strict=True)]
    close(values(y), [brute_shapley(accuracy, 3), slopes], 1e-4)
    assert np.isnan(values(np.where(y == 1, 7, y))).all()

    fed = fv.fedavg(apply, learning_rate=1.0, batch_size=64, local_epochs=1)
    step = fed.train(fed.init(w, KEY), fv.Clients.from_arrays([(x, y)])).updates[0]
    close((step * updates[0]).sum(), -slope(form, x, y, w, updates[0]), 1e-4)


def apply(w, x):
    return x @ w


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::fedjax_value.ValuationWarning")  # So few rows.
@pytest.mark.parametrize("form", ["column", "tokens", "several"])
def test_whole_runs(form):
    x, y, w, updates = problem(form)

    def train(members):
        return x @ (w + updates[members].sum(0))

    def score(members):
        if members:
            return -loss(form, train([*members]), y)
        columns = y.T if form == "several" else [y[y >= 0]]
        shares = [np.bincount(column) / len(column) for column in columns]
        return np.mean([(share * np.log(share)).sum() for share in shares])

    found = fv.whole_run_shapley(train, SIZES, y, KEY, 4, fv.negative_loss)
    close(found.values, brute_shapley(score, 3), 1e-4)


@pytest.mark.parametrize(
    "y, message",
    [
        ([-1, 1, 1], "pass y > 0"),
        ([-100] * 3, "every label is negative"),
        ([[0, 1], [1, 0], [1, 0]], "one-hot"),
        ([0, 1, 2], "label 2 is out of range"),
        ([0, 1, 0.5], "label 0.5 is out of range"),
    ],
)
@pytest.mark.slow
def test_what_is_refused_is_nan_where_it_cannot_be(y, message):
    x, y = RNG.normal(size=(3, 2)).astype("f4"), np.array(y)
    with pytest.raises(fv.InputError, match=message):
        fv.RoundGame(apply, np.eye(2), np.ones((1, 2, 2)), [1], (x, y))
    assert np.isnan(jax.jit(lambda *a: [fv.accuracy(*a), fv.negative_loss(*a)])(x, y)).all()


@pytest.mark.slow
def test_one_hot_labels_train_nobody_under_jit():
    fed, clients = fv.fedavg(apply), fv.Clients.from_arrays([(np.eye(2), np.eye(2))])
    assert not jax.jit(fed.train)(fed.init(np.eye(2), KEY), clients).included.any()


@pytest.mark.slow
def test_outputs_with_logits_are_read_and_a_tuple_is_named():
    z, y = RNG.normal(size=(9, 3)), RNG.integers(3, size=9)
    for outputs in {"logits": z, "hidden": 0}, types.SimpleNamespace(logits=z):
        close(fv.accuracy(outputs, y), (z.argmax(1) == y).mean())
    with pytest.raises(fv.InputError, match="gives a tuple"):
        fv.accuracy((z, z), y)


def test_labels_that_a_causal_model_would_have_shifted_are_refused():
    ids, table = RNG.integers(5, size=(3, 4)), np.zeros((5, 5), "f4")
    with pytest.raises(fv.InputError, match="shift the labels"):
        fv.RoundGame(
            lambda w, x: w[x["input_ids"]], table, table[None], [1], ({"input_ids": ids}, ids)
        )


@pytest.mark.slow
@pytest.mark.parametrize("method", [fv.first_order_values, fv.fitted_weights, fv.class_alignment])
def test_a_loss_that_is_averaged_over_the_batch_is_refused(method):
    x, y, w, updates = problem("column")
    with pytest.raises(fv.InputError, match="one number a sample"):
        method(
            fv.RoundGame(apply, w, updates, SIZES, (x, y)), loss=lambda *a: -fv.negative_loss(*a)
        )


@pytest.mark.slow
def test_a_user_s_own_loss_for_each_token_leaves_the_padding_out():
    x, y, w, updates = problem("tokens")
    game = fv.RoundGame(apply, w, updates, SIZES, (x, y))
    own = fv.first_order_values(game, loss=optax.softmax_cross_entropy_with_integer_labels)
    close(own.values, fv.first_order_values(game).values)


@pytest.mark.slow
def test_the_loss_follows_a_regression_s_metric():
    x, _, w, updates = problem("one logit")
    game = fv.RoundGame(apply, w, updates, SIZES, (x, x[:, 0]), metric=fv.negative_squared_error)
    close(fv.path_values(game).values.sum(), np.diff(game.ends()), 1e-4)


@pytest.mark.slow
def test_whole_targets_in_the_millions_count_as_floats():
    x, _, w, updates = problem("one logit")
    y = (3e6 * x[:, 0]).astype(np.int64)

    def metric(outputs, y):
        return -jnp.mean((outputs[:, 0] - y) ** 2) / jnp.mean(y**2)

    games = [
        fv.RoundGame(apply, w, 1e6 * updates, SIZES, (x, t), metric=metric) for t in (y, 1.0 * y)
    ]
    close(*(game.ends() for game in games))


@pytest.mark.slow
@pytest.mark.parametrize("host", [False, True])
def test_nan_in_the_validation_set_or_before_the_round_is_named(host):
    x, y, w, updates = problem("column")
    # Wide enough for the first layer's outputs to be mixed.
    x, w, updates = np.tile(x, 5), np.tile(w, (5, 1)), np.tile(updates, (1, 5, 1))
    build, holed = fv.host_game if host else fv.RoundGame, x.copy()
    holed[3, 0] = np.nan
    with pytest.raises(fv.InputError, match="row 3 of the validation set holds NaN"):
        build(apply, w, updates, SIZES, (holed, y))
    build(lambda w, x: jnp.nan_to_num(x) @ w, w, updates, SIZES, (holed, y))
    w[0, 0] = np.nan
    with pytest.warns(fv.ValuationWarning, match="the model before the round gives NaN"):
        assert np.isnan(fv.exact_shapley(build(apply, w, updates, SIZES, (x, y))).values).all()


@pytest.mark.slow
@pytest.mark.parametrize("count", [0, 3])
def test_logit_gaps_give_the_metrics_exactly_with_ties_masks_and_padding(count):
    rng = np.random.default_rng(0)
    z = rng.integers(3, size=(30, 4, 6)).astype("f4")
    y, z[..., 5] = rng.integers(-1, 5, size=(30, 4)), -np.inf
    other = rng.normal(size=z.shape)
    other[:5, :, 1:] = -np.inf  # Fewer classes are left than are asked for.
    gaps = jax.jit(lambda: core_labels.logit_gaps(z, y, core_labels.top_classes(other, y, count)))()
    z, real = z[y >= 0], y[y >= 0]
    logs = z[np.arange(len(z)), real] - np.logaddexp.reduce(z, 1)
    found = core_labels.gap_accuracy(gaps, y), core_labels.gap_negative_loss(gaps, y)
    close(found, [(z.argmax(1) == real).mean(), logs.mean()])


def network(params, x):
    return jax.numpy.tanh(x @ params[0]) @ params[1]


def many_classes(**options):
    rng = np.random.default_rng(1)
    x, params = rng.normal(size=(300, 6)), (rng.normal(size=(6, 8)), rng.normal(size=(8, 400)))
    y = (np.tanh(x @ params[0]) @ params[1] + rng.gumbel(size=(300, 400))).argmax(1)
    updates = tuple(0.3 * rng.normal(size=(6, *p.shape)) for p in params)
    return fv.RoundGame(network, params, updates, np.arange(3, 9), (x, y), **options)


@pytest.mark.slow
def test_the_surrogate_reduces_what_would_not_fit_and_refuses_what_it_cannot(monkeypatch):
    small = fv.Execution(memory=5_000_000)
    truth = fv.exact_shapley(many_classes(metric=fv.negative_loss)).values
    monkeypatch.setattr(mixture, "_MOST_OUTPUTS", 1000)
    game = many_classes(metric=fv.negative_loss, execution=small)
    close(fv.exact_shapley(game).values, truth)
    found = fv.surrogate_shapley(game, KEY)
    assert np.linalg.norm(found.values - truth) < 0.05 * np.linalg.norm(truth)
    assert found.evaluations == 2 * 6 + 2
    with pytest.raises(fv.InputError, match="over the memory budget"):
        fv.surrogate_shapley(many_classes(metric=fv.macro_f1, execution=small), KEY)
