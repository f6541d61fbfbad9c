import copy
import functools
import html
import pickle

import jax
import numpy as np
import optax
import pandas as pd
import pytest

import fedjax_value as fv
from fedjax_value import cli
from fedjax_value.reports.scores import spearman
from fedjax_value.samples.saved_run import client
from tests.toys import close

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X = RNG.normal(size=(160, 6)).astype("f4")
Y = (X[:, :3] + 0.5 * RNG.normal(size=(160, 3))).argmax(1)
DATA = {"a": (X[:30], Y[:30]), "<b>": (X[30:53], Y[30:53]), "c": (X[53:100], Y[53:100])}
CLIENTS, HELD = fv.Clients.from_arrays(DATA.values(), [*DATA]), (X[100:], Y[100:])
FIRST = {
    "in": RNG.normal(0, 0.4, (8, 6)).astype("f4"),
    "out": RNG.normal(0, 0.4, (3, 8)).astype("f4"),
}
RULE = {"learning_rate": 0.1, "batch_size": 8, "local_epochs": 2}
ADAM = optax.adam(0.02, eps_root=1e-8)


def net(w, x):
    return jax.numpy.tanh(x @ w["in"].T) @ w["out"].T


@functools.cache
def trained(participation=1.0, optimizer=None):
    """The rule, the checkpoints, and the clients' models in each round."""

    def saved(report):
        round = jax.device_get(report.round)
        own = [
            {k: w + round.updates[k][i] for k, w in round.params.items()}
            for i in range(len(round.cohort))
        ]
        names = [CLIENTS.ids[i] for i in round.cohort]
        return jax.device_get(report.state.params), dict(zip(names, own, strict=True))

    fed = fv.fedavg(net, **RULE, participation=participation, optimizer=optimizer)
    run = fv.simulate(fed, FIRST, CLIENTS, KEY, rounds=5, on_round=saved)
    return fed, [FIRST, *(e.notes[0] for e in run.history)], [e.notes[1] for e in run.history]


def exact(fed, held=HELD, **options):
    return np.asarray(
        fv.exact_influence(fed, FIRST, CLIENTS, held, KEY, rounds=5, **options).values
    )


def value(checkpoints=None, clients=DATA, model=net, **options):
    checkpoints = trained()[1] if checkpoints is None else checkpoints
    return fv.value_samples(model, checkpoints, clients, HELD, **RULE | options)


def error(found, truth):
    return np.linalg.norm(found - truth) / np.linalg.norm(truth)


def test_full_batches_over_a_frozen_base_give_the_derivative_of_training_in_numpy():
    """One step a round leaves no shuffle, and the Gauss-Newton matrix is the Hessian."""
    x, y, rates = X[:100].astype(float), X[:, 0] - X[:, 1] ** 2, [0.2, 0.1, 0.05]

    def run(weights):
        models = [np.zeros(6)]
        for rate in rates:
            models.append(
                models[-1] - rate * 2 * x.T @ (weights * (x @ models[-1] - y[:100])) / 100
            )
        return models

    def loss(weights):
        return np.mean((X[100:] @ run(weights)[-1] - y[100:]) ** 2)

    truth = [(loss(1 - 1e-4 * row) - loss(1 + 1e-4 * row)) / 2e-4 for row in np.eye(100)]
    rule = {"learning_rate": rates, "batch_size": 70, "local_epochs": 1, "loss": fv.squared_error}
    clients = [(x[:30], y[:30]), (x[:0], y[:0]), (x[30:], y[30:100])]
    saved = [{"w": w} for w in run(1)]
    saved[0] |= {"base": np.ones(6)}  # It is frozen, and the caller's order is not that of names.

    def apply(params, x):
        w, base = params.values()
        return x * base**2 @ w

    found = fv.value_samples(apply, saved, clients, (X[100:], y[100:]), **rule)
    assert error(found.values, truth) < 1e-4
    close(found.loss, (x @ run(1)[-1] - y[:100]) ** 2)
    close(found.client_values, [sum(truth[:30]), 0, sum(truth[30:])], 1e-4)


@pytest.mark.slow
def test_values_are_near_exact_influence_for_the_mean_loss_and_for_groups():
    fed, checkpoints, _ = trained()
    assert error(value(target="trajectory").values, exact(fed, target="trajectory")) < 0.15
    found, predicted = value(groups="classes"), net(checkpoints[-1], HELD[0]).argmax(1)
    truth = exact(fed)
    assert error(value(shuffles=4).values, truth) < error(found.values, truth) < 0.2
    shares = np.bincount(HELD[1]) / 60
    assert error(shares @ np.array([*found.by_group.values()]), found.values) < 0.02
    row = int(np.argmax(predicted != HELD[1]))
    groups = {"mistake": [row], "mask": HELD[1] == 1, "last": 59}
    found = value(groups=groups, explain="prediction")
    assert (
        error(found.by_group["mistake"], exact(fed, (HELD[0][[row]], predicted[row, None]))) < 0.2
    )
    top, order = found.top("mistake", 2), np.argsort(found.by_group["mistake"])
    assert top.index.tolist() == order[[-1, -2, 0, 1]].tolist()
    assert (found.input(top.index[0]) == X[top.index[0]]).all()


@pytest.mark.slow
def test_adam_is_followed_with_or_without_room_for_its_gradients(monkeypatch):
    fed, checkpoints, _ = trained(optimizer=ADAM)
    found = value(checkpoints, optimizer=ADAM).values
    assert error(found, exact(fed)) < 0.45
    # Scaling every weight leaves Adam's steps as they are, so the slopes add up to nothing.
    assert abs(found.sum()) < 0.1 * np.abs(found).sum()
    monkeypatch.setattr(client, "_TAPE_BYTES", 0)
    assert error(value(checkpoints, optimizer=ADAM).values, found) < 0.1


@pytest.mark.slow
def test_cohorts_and_saved_client_models_are_used():
    fed, checkpoints, local = trained(participation=0.34)
    truth, cohorts = exact(fed), [[*models] for models in local]
    assert error(value(checkpoints, cohorts=cohorts).values, truth) < 0.25
    assert error(value(checkpoints, client_models=local).values, truth) < 0.25
    with pytest.raises(fv.InputError, match="do not average to checkpoint 2:"):
        value(checkpoints, client_models=[local[0], local[0], *local[2:]])
    with pytest.raises(fv.InputError, match="cohort"):
        value(checkpoints)


@pytest.mark.slow
def test_clients_that_run_their_own_parts_give_the_same_values_and_send_no_sample():
    class Remote:
        def __init__(self, data):
            self._part = fv.ClientPart(net, FIRST, data, **RULE)
            self.size = self._part.size

        def __getattr__(self, name):
            def call(*arguments):
                sent.append(pickle.dumps(getattr(self._part, name)(*copy.deepcopy(arguments))))
                return pickle.loads(sent[-1])

            return call

    sent, whole = [], value()
    found = value(clients={name: Remote(data) for name, data in DATA.items()})
    assert (found.values == whole.values).all() and (found.loss == whole.loss).all()
    assert found.input(0) is None and not any(x.tobytes() in m for x in X for m in sent)
    alone = value(clients={"<b>": DATA["<b>"]}, sizes={"a": 30, "c": 47})
    assert spearman(alone.values, whole.values[30:53]) > 0.9


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda c: [*c[:2], None, *c[3:]], "checkpoint 2 is missing"),
        (lambda c: {0: c[0], 1: c[1], 3: c[3]}, "checkpoint 2 is missing"),
        (lambda c: [*c[:3], {"in": c[3]["in"]}], "checkpoint 3 lacks out"),
        (
            lambda c: [c[0], c[1] | {"out": np.ones((4, 8))}],
            r"checkpoint 1 has shape \(4, 8\) at out",
        ),
        (lambda c: [c[0], c[1] | {"more": np.ones(1)}], "checkpoint 1 has the key more"),
        (lambda c: [c[0], "no/such.npz"], "such.npz is missing"),
        (lambda c: [c[0], c[0]], "no weight differs"),
        (lambda c: c[:1], "at least two"),
    ],
)
def test_a_missing_or_mismatched_checkpoint_is_named(change, message):
    with pytest.raises(fv.InputError, match=message):
        value(change(trained()[1]))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"cohorts": [["a"]] * 4}, "cohorts has 4 rounds, but 6 checkpoints make 5"),
        ({"cohorts": [["z"]] * 5}, "round 0 names the client 'z'"),
        (
            {"client_models": [{"a": {"in": FIRST["in"].copy()}}] * 5},
            "client 'a' in round 0 lacks out",
        ),
        ({"groups": {"far": [60]}}, "the group 'far' must list validation rows from 0 to 59"),
        ({"clients": {"a": (X[:3], [0, 1, 7])}}, "the client 'a': label 7 is out of range"),
        ({"clients": {"a": (X[:3, :2], Y[:3])}}, "the client 'a': the model fails on its x"),
        ({"optimizer": "lion"}, "sgd, momentum, adam, adamw"),
        ({"learning_rate": [0.1] * 3}, "learning_rate has 3 rates"),
    ],
)
def test_bad_arguments_get_their_cause(options, message):
    with pytest.raises(fv.InputError, match=message):
        value(**options)


@pytest.mark.slow
def test_checkpoints_that_training_would_not_have_led_to_are_refused():
    checkpoints = trained()[1]
    with pytest.raises(fv.InputError, match=r"every round was saved|checkpoint 2 cannot"):
        value(checkpoints[:2] + checkpoints[3:])
    with pytest.raises(fv.InputError, match="check the learning rate"):
        value(learning_rate=0.02)


@pytest.mark.parametrize("factor", [1e3, np.nan, 0])
def test_a_run_that_diverged_gives_a_warning_and_no_ranking(factor, tmp_path):
    checkpoints = [*trained()[1]]
    checkpoints[5] = checkpoints[5] | {"out": -factor * checkpoints[5]["out"]}
    with pytest.warns(fv.ValuationWarning, match="diverged, so no sample is ranked: checkpoint 5"):
        found = value(checkpoints, groups="classes")
    assert found.diverged and found.table()["rank"].isna().all() and found.top(0).empty
    page = found.report(tmp_path).read_text(encoding="utf-8")
    assert "Training diverged" in page and "Did most" not in page


@pytest.mark.slow
def test_the_report_shows_text_as_text_and_is_rebuilt_from_its_folder(tmp_path):
    found, names = value(groups={"<i>": [3], "b": [4, 5], "c": [6]}), ["=1+1", "NA", "007"]
    path = found.report(tmp_path, class_names=names, text=lambda x: f"=<script>{x[0]:.4f}")
    page, best = path.read_text(encoding="utf-8"), found.by_group["<i>"].argmax()
    assert html.escape(f"=<script>{X[best, 0]:.4f}") in page and ">007<" in page and ">NA<" in page
    assert not any(tag in page for tag in ("<script>", "<i>", "<b>"))
    assert ",=" not in (tmp_path / "causes.csv").read_text(encoding="utf-8")
    close(pd.read_csv(tmp_path / "samples.csv")["value for <i>"].to_numpy(), found.by_group["<i>"])
    cli.main(["report", str(tmp_path)])
    assert path.read_text(encoding="utf-8") == page


@pytest.mark.slow
@pytest.mark.parametrize("loss", [fv.cross_entropy, lambda z, y: fv.cross_entropy(z, y)])
@pytest.mark.parametrize("kind, most", [("float32", 0.01), ("bfloat16", 0.1)])
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # Its forward mode loads old code.
def test_a_pytorch_module_gives_the_values_of_jax(loss, kind, most):
    torch = pytest.importorskip("torch")
    layers = torch.nn.Linear(6, 8, False), torch.nn.Tanh(), torch.nn.Linear(8, 3, False)
    module = torch.nn.Sequential(*layers, torch.nn.Dropout()).to(getattr(torch, kind))
    own, checkpoints = copy.deepcopy(module.state_dict()), trained()[1][:3]
    states = [
        {"0.weight": torch.tensor(w["in"]), "2.weight": torch.tensor(w["out"])} for w in checkpoints
    ]
    found, truth = value(states, model=module, loss=loss), value(checkpoints)
    assert error(found.values, truth.values) < most and error(found.loss, truth.loss) < most
    assert module.training and all((own[key] == t).all() for key, t in module.state_dict().items())


@pytest.mark.slow
def test_pytorch_s_own_training_with_batch_norm_and_padded_tokens_against_retraining():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)

    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head = torch.nn.Embedding(9, 5), torch.nn.Linear(5, 3)
            self.norm = torch.nn.BatchNorm1d(5, momentum=1)
            self.words.requires_grad_(False)

        def forward(self, ids):
            return self.head(self.norm(self.words(ids).mT).mT)

    ids, first = torch.randint(9, (60, 4)), Tagger()
    y = torch.where(torch.rand(60, 4) < 0.2, -100, (ids + (torch.rand(60, 1) < 0.2)) % 3)

    def losses(model, rows):
        return torch.nn.functional.cross_entropy(model(ids[rows]).mT, y[rows], reduction="none")

    def run(weights):
        model, states = copy.deepcopy(first), [first.state_dict()]
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.2)
        for _ in range(3):
            optimizer.zero_grad()
            (losses(model, slice(20)).sum(1) @ weights / (y[:20] >= 0).sum()).backward()
            optimizer.step()
            states.append(copy.deepcopy(model.state_dict()))
        return states, (losses(model.eval(), slice(20, 60)).sum() / (y[20:] >= 0).sum()).item()

    states, whole = run(torch.ones(20))
    rule = {"learning_rate": 0.2, "batch_size": 20, "local_epochs": 1, "optimizer": torch.optim.SGD}
    found = fv.value_samples(first, states, [(ids[:20], y[:20])], (ids[20:], y[20:]), **rule)
    assert error(found.values, [run(1 - row)[1] - whole for row in torch.eye(20)]) < 0.1
