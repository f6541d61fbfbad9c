"""Models that give probabilities, and metrics and targets that would be misread."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as sk

import fedjax_value as fv
from tests.toys import KEY, brute_shapley, close

pytestmark = pytest.mark.filterwarnings("ignore::fedjax_value.ValuationWarning")  # So few rows.

RNG = np.random.default_rng(0)
X, SIZES = RNG.normal(size=(60, 3)).astype("f4"), np.array([30, 20, 10])
Y = {1: (X[:, 0] > 0).astype(int), 3: X.argmax(1)}
UPDATES = np.stack([a * np.eye(3) + 0.3 * RNG.normal(size=(3, 3)) for a in (1, 0.5, -1)])


def game(last, width, metric, build=fv.RoundGame, scale=1.0):
    updates = (scale * UPDATES[..., :width]).astype("f4")
    parts = 0 * updates[0], updates, SIZES, (X, Y[width])
    return build(lambda w, x: last(x @ w), *parts, metric=metric)


def bare(apply, start, updates, sizes, validation, metric):
    def outputs(mixtures):
        return np.stack([apply(start + np.tensordot(w, updates, 1), X) for w in mixtures])

    return fv.OutputGame(outputs, sizes, validation[1], metric=metric, host=True)


def mixed(members, width=3):
    return X @ np.average(UPDATES[[*members], :, :width], 0, SIZES[[*members]])


@pytest.mark.parametrize("build", [fv.RoundGame, fv.host_game, bare])
@pytest.mark.parametrize(
    "last, width, metric, cause",
    [
        (jax.nn.sigmoid, 1, fv.accuracy, "sigmoid"),
        (lambda z: 1 / (1 + jnp.exp(-z[:, 0])), 1, fv.macro_f1, "sigmoid"),
        (jax.nn.softmax, 3, fv.negative_loss, "softmax"),
        (lambda z: jnp.exp(jax.nn.log_softmax(z)), 3, fv.auroc, "softmax"),
    ],
)
@pytest.mark.slow
def test_probabilities_are_refused_where_they_change_the_metric(last, width, metric, cause, build):
    with pytest.raises(fv.InputError, match=f"ends in a {cause}"):
        fv.solo(game(last, width, metric, build))


@pytest.mark.slow
def test_they_are_refused_under_jit_and_by_every_loss():
    with pytest.raises(fv.InputError, match="ends in a log-sigmoid"):
        jax.jit(lambda s: game(jax.nn.log_sigmoid, 1, fv.accuracy, scale=s).sizes)(1.0)
    for method in fv.path_values, fv.fitted_weights, fv.class_alignment:
        with pytest.raises(fv.InputError, match="softmax, but cross_entropy takes logits"):
            method(game(jax.nn.softmax, 3, fv.accuracy))
    apply, start, data = lambda w, x: jax.nn.softmax(x @ w), np.zeros((3, 3), "f4"), (X, Y[3])
    fed = fv.fedavg(apply)
    with pytest.raises(fv.InputError, match="ends in a softmax"):
        jax.jit(fed.train)(fed.init(start, KEY), fv.Clients.from_arrays([data]))
    with pytest.raises(fv.InputError, match="ends in a softmax"):
        rule = {"learning_rate": 0.1, "batch_size": 60, "local_epochs": 1}
        fv.value_samples(apply, [start, start + np.eye(3)], [data], data, **rule)


@pytest.mark.slow
@pytest.mark.parametrize(
    "last, width, metric",
    [
        (jax.nn.softmax, 3, fv.accuracy),
        (jax.nn.log_softmax, 3, fv.negative_loss),
        (jax.nn.sigmoid, 1, fv.auroc),
    ],
)
def test_an_activation_that_changes_nothing_is_taken(last, width, metric):
    def value(members):
        logits = mixed(members, width) if members else 0 * X[:, :width]
        return float(jax.jit(metric)(logits, Y[width]))

    close(fv.exact_shapley(game(last, width, metric)).values, brute_shapley(value, 3))


@pytest.mark.slow
@pytest.mark.parametrize("build", [fv.RoundGame, fv.host_game, bare])
def test_logits_that_lie_between_0_and_1_are_taken(build):
    found = game(lambda z: 0.5 + 2 * jnp.tanh(z), 1, fv.negative_loss, build, scale=0.01)
    joint = fv.negative_loss(0.5 + 2 * np.tanh(0.01 * mixed((0, 1, 2), 1)), Y[1])
    close(found.ends()[1], joint)


def whole_run(train, y, metric, **options):
    def told(mask):
        return train(np.flatnonzero(mask))

    return fv.whole_run_shapley(told, SIZES, y, KEY, 4, metric, baseline=0, **options).values


def truth(score):
    return brute_shapley(lambda members: score(members) if members else 0, 3)


@pytest.mark.slow
def test_a_whole_run_reads_a_softmax_and_asks_about_a_sigmoid():
    def chances(members):
        return softmax(mixed(members), 1)

    close(
        whole_run(chances, Y[3], fv.negative_loss), truth(lambda s: -sk.log_loss(Y[3], chances(s)))
    )
    with pytest.raises(fv.InputError, match='pass outputs="probabilities" or'):
        whole_run(lambda members: expit(mixed(members, 1)), Y[1], fv.accuracy)


@pytest.mark.slow
def test_value_clients_reads_a_sigmoid_that_is_trained_by_a_loss_of_its_own():
    def loss(p, y):
        return -jnp.log(jnp.where(y, p, 1 - p))

    clients = fv.Clients.from_arrays([(X[:20], Y[1][:20]), (X[20:40], 1 - Y[1][20:40])])
    feds = fv.fedavg(lambda w, x: jax.nn.sigmoid(x @ w), loss=loss), fv.fedavg(lambda w, x: x @ w)
    rest = np.zeros(3, "f4"), clients, (X[40:], Y[1][40:]), KEY, 2, 2, fv.negative_loss
    close(*(fv.value_clients(fed, *rest, progress=False).values for fed in feds))


@pytest.mark.slow
@pytest.mark.parametrize("read", [jnp.asarray, np.asarray])
def test_a_metric_gets_its_labels_as_they_were_given(read):
    y = Y[1][:, None] > 0

    def hits(outputs, labels):
        assert labels.dtype == bool
        return ((read(outputs) > 0) == labels).mean()

    train = functools.partial(mixed, width=1)
    close(whole_run(train, y, hits), truth(lambda members: hits(train(members), y)))


@pytest.mark.parametrize(
    "metric",
    [
        sk.r2_score,
        functools.partial(sk.f1_score, average="macro"),
        lambda labels, z: 0.0,
        lambda y, y_hat: 0.0,
        lambda t, p: 0.0,
    ],
)
def test_a_metric_that_takes_the_labels_first_is_refused(metric):
    for call in lambda: whole_run(mixed, Y[3], metric), lambda: game(jnp.asarray, 3, metric):
        with pytest.raises(fv.InputError, match=r"the order here is \(outputs, y\)"):
            call()


def test_one_that_takes_them_last_is_not():
    wrapped = functools.wraps(sk.r2_score)(lambda outputs, y: 0.0)
    for metric in wrapped, lambda y, t: 0.0, lambda y_pred, y_true: 0.0, lambda pred_labels, y: 0.0:
        game(jnp.asarray, 3, metric)


@pytest.mark.slow
@pytest.mark.parametrize(
    "metric",
    [fv.r_squared, lambda z, y: sk.r2_score(y, z), lambda z, y: fv.r_squared(z, y)],
)
def test_a_whole_run_s_targets_may_lie_far_from_0(metric):
    shift = np.array([1e9, 0, -1e6])

    def train(mask):
        return mixed(np.flatnonzero(mask)) + shift

    found = fv.whole_run_shapley(train, SIZES, X + shift, KEY, 4, metric, "values")
    close(found.values, truth(lambda members: sk.r2_score(X, mixed(members))))


@pytest.mark.slow
@pytest.mark.parametrize("build", [fv.RoundGame, fv.host_game])
def test_a_round_s_are_refused_where_float32_would_lose_them(build):
    def joint(shift):
        parts = np.zeros((3, 3)), UPDATES, SIZES, (X, X + np.float64(shift))
        return build(lambda w, x: x @ w + shift, *parts, metric=fv.r_squared).ends()[1]

    close(joint(2000), sk.r2_score(X, mixed((0, 1, 2))), 1e-3)
    with pytest.raises(fv.InputError, match="too far from 0 for float32"):
        joint(1e9)
