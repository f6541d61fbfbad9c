"""Runs that NumPy or PyTorch trained: FedAvg as described is valued, and any other is refused."""

import copy

import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_value as fv

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
Y = np.append(np.sort(RNG.integers(3, size=130)), RNG.integers(3, size=60))
X = (RNG.normal(size=(190, 12)) + 1.5 * np.eye(12)[Y]).astype("f4")
DATA, HELD = [(X[a:b], Y[a:b]) for a, b in [(0, 20), (20, 55), (55, 130)]], (X[130:], Y[130:])
SIZES = np.array([20, 35, 75])
RULE = {"learning_rate": 0.05, "batch_size": 16, "local_epochs": 1}


def linear(w, x):
    return x @ w


def mean(updates, sizes, last):
    return np.average(updates, 0, sizes)


def clipped(updates, sizes, last):
    lengths = np.linalg.norm(updates, axis=(1, 2), keepdims=True)
    return np.average(updates * np.minimum(1, np.median(lengths) / lengths), 0, sizes)


def trained(server=mean, seed=0, cohort=3, shuffle=True, drop_last=False, weights=None):
    """The checkpoints and the cohorts."""
    rng, models, cohorts, step = np.random.default_rng(seed), [np.zeros((12, 3))], [], 0

    def update(client):
        (x, y), w = DATA[client], models[-1]
        own = np.ones(len(y)) if weights is None else np.split(weights, SIZES.cumsum())[client]
        order = rng.permutation(len(y)) if shuffle else np.arange(len(y))
        for rows in np.split(order, range(16, len(y), 16))[: -1 if drop_last else None]:
            odds = np.exp(x[rows] @ w)
            slopes = odds / odds.sum(1, keepdims=True) - np.eye(3)[y[rows]]
            w = w - 0.05 * x[rows].T * own[rows] @ slopes / len(rows)
        return w - models[-1]

    for _ in range(5):
        cohorts.append(rng.permutation(3)[:cohort])
        step = server(np.array([*map(update, cohorts[-1])]), SIZES[cohorts[-1]], step)
        models.append(models[-1] + step)
    return models, cohorts


def value(models, cohorts):
    return fv.value_samples(linear, models, DATA, HELD, **RULE, cohorts=cohorts).values


def error(found, truth):
    return np.linalg.norm(found - truth) / np.linalg.norm(truth)


@pytest.mark.parametrize(
    "server, cause",
    [
        (lambda u, sizes, last: mean(u, sizes, last) + 0.3 * last, "server momentum"),
        (lambda *round: 0.6 * mean(*round), "shorter"),
        (lambda *round: 0.01 * np.sign(mean(*round)), "optimiser"),
        (lambda u, sizes, last: u.mean(0), "weigh"),
        (lambda u, sizes, last: np.average(u, 0, sizes**0.5), "weigh"),
        (lambda u, sizes, last: np.median(u, 0), "server"),
        (clipped, "clip"),
    ],
)
def test_a_server_that_does_not_take_the_mean_by_size_is_refused(server, cause):
    with pytest.raises(fv.InputError, match=cause):
        value(*trained(server))


def test_a_client_by_itself_refuses_server_momentum():
    def alone(server):
        sizes = dict(enumerate(SIZES))
        return fv.value_samples(linear, trained(server)[0], {2: DATA[2]}, HELD, **RULE, sizes=sizes)

    assert np.isfinite(alone(mean).values).all()
    with pytest.raises(fv.InputError, match="server momentum"):
        alone(lambda u, sizes, last: mean(u, sizes, last) + 0.5 * last)


@pytest.mark.parametrize("kind", [np.float32, np.float16, jnp.bfloat16])
@pytest.mark.parametrize("cohort", [1, 3])
def test_ordinary_runs_are_not_refused(kind, cohort):
    for seed in range(5):
        models, cohorts = trained(seed=seed, cohort=cohort)
        assert np.isfinite(value([w.astype(kind).astype("f4") for w in models], cohorts)).all()


def test_clients_that_neither_shuffle_nor_use_the_last_batch_get_the_values_of_retraining():
    def loss(weights):
        logits = HELD[0] @ trained(shuffle=False, drop_last=True, weights=weights)[0][-1]
        return np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(60), HELD[1]])

    truth = [(loss(1 - 1e-4 * row) - loss(1 + 1e-4 * row)) / 2e-4 for row in np.eye(130)]
    assert error(value(*trained(shuffle=False, drop_last=True)), truth) < 0.05


def pytorch_run(net, training, weights, rounds=4, momentum=0.0):
    """Full batches, and a server that averages only the parameters. Also the last loss."""
    import torch

    params = {name: p.detach().requires_grad_() for name, p in net.named_parameters()}
    saved, step, cross_entropy = [params], {}, torch.nn.functional.cross_entropy

    def outputs(params, x, training):
        return torch.func.functional_call(copy.deepcopy(net).train(training), params, 3 * x + 2)

    for _ in range(rounds):
        step = {name: momentum * step.get(name, 0) for name in params}
        for (x, y), own in zip(DATA, weights.split(SIZES.tolist()), strict=True):
            logits = outputs(params, torch.tensor(x), training)
            loss = cross_entropy(logits, torch.tensor(y), reduction="none") @ own / 130
            slopes = torch.autograd.grad(loss, [*params.values()], create_graph=True)
            step = {name: step[name] - 0.1 * g for name, g in zip(params, slopes, strict=True)}
        saved.append(params := {name: p + step[name] for name, p in params.items()})
    last = cross_entropy(outputs(params, torch.tensor(HELD[0]), False), torch.tensor(HELD[1]))
    return [{name: p.detach() for name, p in each.items()} for each in saved], last


def pytorch_values(net, saved):
    *clients, held = [(3 * x + 2, y) for x, y in [*DATA, HELD]]
    rule = {"learning_rate": 0.1, "batch_size": 75, "local_epochs": 1}
    return fv.value_samples(net, saved, clients, held, **rule).values


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("buffers", [False, True])
def test_batch_norm_whose_statistics_never_change_gives_the_derivative_of_training(frozen, buffers):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    nn, weights = torch.nn, torch.ones(130, requires_grad=True)
    net = nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
    net[1].running_mean += 0.3  # As after pretraining.
    saved, last = pytorch_run(net, not frozen, weights)
    saved = [(net.state_dict() if buffers else {}) | each for each in saved]
    assert error(pytorch_values(net, saved), -torch.autograd.grad(last, weights)[0].numpy()) < 0.15


def test_pytorch_s_dropout_is_not_taken_for_another_server_and_hides_none():
    torch = pytest.importorskip("torch")
    nn = torch.nn
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Dropout(0.6), nn.Linear(16, 3))
    saved, state = pytorch_run(net, True, torch.ones(130), 12)[0], torch.get_rng_state()
    assert np.isfinite(pytorch_values(net, saved)).all()
    assert (torch.get_rng_state() == state).all()
    with pytest.raises(fv.InputError, match="momentum"):
        pytorch_values(net, pytorch_run(net, True, torch.ones(130), 12, 0.5)[0])
