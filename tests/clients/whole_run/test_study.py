"""Whole-run values for learners in NumPy, against brute force."""

import jax
import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from sklearn import metrics

import fedjax_value as fv
from fedjax_value.clients.whole_run import verdicts
from tests.toys import KEY, brute_shapley, close, samples

pytestmark = pytest.mark.filterwarnings("ignore:the values are too uncertain")
X, Y = samples(300, 99)


class Learner:
    """Gaussian class means with the classes' shares, on skewed clients. It lists its calls."""

    def __init__(self, count, seed=0, x=X):
        rng, self.parts, self.calls, self.x = np.random.default_rng(seed), [], [], x
        for client in range(count):
            x, y = samples(rng.integers(30, 150), 1000 * seed + client)
            kept = rng.random(len(y)) < np.maximum(rng.dirichlet([0.5] * 3), 0.05)[y]
            self.parts.append((x[kept], y[kept]))
        self.sizes = np.array([len(y) for _, y in self.parts])

    def __call__(self, members):
        self.calls.append(members)
        x, y = map(
            np.concatenate, zip(*[self.parts[i] for i in np.flatnonzero(members)], strict=True)
        )
        counts = np.bincount(y, minlength=3) + 0.5
        means = np.eye(3)[y].T @ x / counts[:, None]
        return self.x @ means.T - (means**2).sum(1) / 2 + np.log(counts)

    def truth(self, score, empty):
        count = len(self.parts)
        return brute_shapley(lambda s: score(self(np.isin(range(count), s))) if s else empty, count)


def accuracy(z):
    return (z.argmax(1) == Y).mean()


def misplaced(values, truth):
    return np.abs(verdicts.shares(values) - verdicts.shares(truth)).sum() / 2


MAJORITY = np.bincount(Y).max() / len(Y)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_budget_for_every_coalition_is_exact(count):
    train = Learner(count)
    found = fv.whole_run_shapley(train, train.sizes, Y, KEY, trainings=max(2 ** (count - 1), 2))
    assert len(train.calls) == found.evaluations == 2**count - 1 and found.info["exact"]
    close(found.values, train.truth(accuracy, MAJORITY))
    assert not found.info["stderr_stand_in"].any() and found.stderr.all()


@pytest.mark.parametrize(("count", "trainings"), [(3, 2), (4, 2.7), (5, 15.9), (9, 6), (60, 2.1)])
@pytest.mark.slow
def test_the_budget_holds_no_coalition_is_repeated_and_the_values_add_up(count, trainings):
    train = Learner(count)
    found = fv.whole_run_shapley(train, train.sizes, Y, KEY, trainings, baseline=0.25)
    calls = np.array(train.calls)
    spent = (calls @ train.sizes).sum() / train.sizes.sum()
    assert trainings - 1 < spent <= trainings and spent == pytest.approx(found.info["trainings"])
    assert calls.any(1).all() and len(np.unique(calls, axis=0)) == len(calls) == found.evaluations
    close(found.values.sum(), accuracy(train(np.ones(count, bool))) - 0.25)
    assert np.isfinite(found.stderr).all()


@pytest.mark.slow
def test_more_trainings_come_nearer_than_the_free_ways_and_the_intervals_hold():
    errors, held = [], []
    for seed in range(4):
        train = Learner(6, seed)
        truth = train.truth(accuracy, MAJORITY)
        found = [fv.whole_run_shapley(train, train.sizes, Y, KEY, cost) for cost in (2, 10)]
        contenders = np.ones(6), train.sizes, *(each.values for each in found)
        errors.append([misplaced(values, truth) for values in contenders])
        held += [abs(e.values - truth) < 1.96 * e.info["stderr_stand_in"] for e in found]
    equal, size, two, ten = np.mean(errors, 0)
    assert ten < two < min(equal, size) / 2 and np.mean(held) > 0.85


@pytest.mark.slow
def test_twins_are_paid_alike_and_an_empty_client_is_left_out():
    train = Learner(3)
    train.parts = [*train.parts, train.parts[0], None]
    sizes = [*train.sizes, train.sizes[0], 0]
    study = fv.WholeRunStudy(sizes, Y, KEY, trainings=2, ids="abcde")
    study.run(train)
    result = fv.ClientValues.of(study)
    assert not np.array(train.calls)[:, 4].any() and ("a", "d") in result.ties()
    close(result.values[0], result.values[3])
    assert result.estimate.excluded.tolist() == [False] * 4 + [True] and result.values[4] == 0
    assert result.table().loc["e", ["rank", "share_high"]].tolist() == [5, 0]


def test_models_that_are_all_the_same_share_equally():
    outputs = Learner(1)(np.ones(1, bool))
    found = fv.whole_run_shapley(lambda members: outputs, [1, 10, 100, 10**7], Y, KEY, 3)
    close(found.values, np.full(4, (accuracy(outputs) - MAJORITY) / 4))


@pytest.mark.slow
def test_every_form_of_outputs_and_of_metric_gives_the_same_values():
    train, y = Learner(4), (Y > 0) * 1

    def chance(members):
        return 1 - softmax(train(members), 1)[:, 0]

    forms = [
        (chance, "probabilities", fv.negative_loss),
        (lambda m: chance(m)[:, None], "probabilities", lambda p, y: -metrics.log_loss(y, p)),
        (lambda m: np.stack([1 - chance(m), chance(m)], 1), "probabilities", fv.negative_loss),
        (lambda m: np.log(chance(m) / (1 - chance(m))), "logits", fv.negative_loss),
        (
            lambda m: np.log(chance(m) / (1 - chance(m))),
            "logits",
            lambda z, y: jax.nn.log_sigmoid(z * (2 * y - 1)).mean(),
        ),
    ]
    found = [fv.whole_run_shapley(f, train.sizes, y, KEY, 3, m, kind) for f, kind, m in forms]
    for other in found[1:]:
        close(other.values, found[0].values, 1e-4)
        np.testing.assert_allclose(other.stderr, found[0].stderr, rtol=0.6)
    close(found[0].info["baseline"], -metrics.log_loss(y, np.full(len(y), y.mean())))


@pytest.mark.slow
def test_a_regression():
    rng = np.random.default_rng(0)
    slope, sizes, noise = rng.normal(size=12), [14, 20, 40, 20, 30], [0.3, 0.3, 0.3, 2, 1]
    xs = [rng.normal(size=(size, 12)) for size in (*sizes, 200)]
    ys = [
        50 + x @ slope + s * rng.normal(size=len(x)) for x, s in zip(xs, (*noise, 0.3), strict=True)
    ]

    def train(members):
        x, y = (np.concatenate([a[i] for i in np.flatnonzero(members)]) for a in (xs, ys))
        return 50 + xs[-1] @ np.linalg.solve(x.T @ x + 5 * np.eye(12), x.T @ (y - 50))

    truth = brute_shapley(
        lambda s: metrics.r2_score(ys[-1], train(np.isin(range(5), s))) if s else 0, 5
    )
    few, every = (
        fv.whole_run_shapley(train, sizes, ys[-1], KEY, cost, fv.r_squared, "values")
        for cost in (5, 16)
    )
    close(every.values, truth, 1e-4)
    assert misplaced(few.values, truth) < misplaced(np.ones(5), truth) / 3


@pytest.mark.parametrize(
    "metric", [fv.accuracy, fv.auroc, fv.macro_f1, lambda z, y: fv.accuracy(z, y)]
)
@pytest.mark.slow
def test_the_error_from_the_rows_is_their_spread_over_fresh_draws(metric):
    found = []
    for seed in range(40):
        x, y = samples(200, 500 + seed)
        train = Learner(3, x=x)
        found.append(fv.whole_run_shapley(train, train.sizes, y, KEY, 4, metric, baseline=0))
    stated = np.mean([each.stderr**2 for each in found]) ** 0.5
    # The spread of 40 draws is itself known to about 11%.
    assert stated == pytest.approx(
        np.var([each.values for each in found], 0, ddof=1).mean() ** 0.5, rel=0.3
    )


@pytest.mark.slow
def test_seeds_are_averaged_and_their_spread_is_stated():
    learner = Learner(3)

    def train(members, seed):
        rng = np.random.default_rng([seed, *members * 1])
        return learner(members) + rng.normal(size=3)

    def run(train, **more):
        return fv.whole_run_shapley(train, learner.sizes, Y, KEY, 4, **more)

    each = np.array([run(lambda members, s=seed: train(members, s)).values for seed in range(20)])
    found = run(train, seeds=20)
    close(found.values, each.mean(0))
    np.testing.assert_allclose(found.info["stderr_seeds"], each.std(0, ddof=1) / 20**0.5, rtol=0.25)
    assert found.evaluations == 140 and found.info["trainings"] == 80


@pytest.mark.slow
def test_the_advice_names_the_largest_error():
    for rows, trainings, remedy in [
        (30, 16, "More validation rows"),
        (20_000, 2, "More trainings"),
    ]:
        x, y = samples(rows, 7)
        train = Learner(5, x=x)
        study = fv.WholeRunStudy(train.sizes, y, KEY, trainings=trainings)
        study.run(train)
        assert fv.ClientValues.of(study).about.advice.startswith(remedy)


def test_the_baseline_is_the_better_of_a_guess_and_the_starting_model():
    train = Learner(3)
    good = train(
        np.eye(3, dtype=bool)[np.argmin([accuracy(train(m)) for m in np.eye(3, dtype=bool)])]
    )
    for start, expected in [(good, max(accuracy(good), MAJORITY)), (-good, MAJORITY)]:
        close(
            fv.whole_run_shapley(train, train.sizes, Y, KEY, 2, start=start).info["baseline"],
            expected,
        )
    with pytest.warns(fv.ValuationWarning, match="no better than the baseline"):
        fv.whole_run_shapley(train, train.sizes, Y, KEY, 2, baseline=0.99)


@pytest.mark.slow
def test_ask_and_tell_in_any_order_across_restarts(tmp_path):
    train, rng = Learner(6), np.random.default_rng(0)
    whole = fv.whole_run_shapley(train, train.sizes, Y, KEY, 5)

    def reopened(trainings=5):
        return fv.WholeRunStudy(train.sizes, Y, KEY, trainings=trainings, checkpoint=tmp_path)

    with pytest.raises(fv.InputError, match=r"7 of those have not been told, such as .*\[0, 1, 2"):
        reopened().estimate()
    while len(wanted := (study := reopened()).ask()):
        study.tell(members := rng.choice(wanted), train(members))
    np.testing.assert_array_equal(reopened().estimate().values, whole.values)
    assert len(reopened(8).ask(2)) == 2
    with pytest.raises(fv.InputError, match="was saved by a run with y_val"):
        fv.WholeRunStudy(train.sizes, Y[::-1], KEY, checkpoint=tmp_path)
    (killed := tmp_path / ".partial-training-0-0123456789abcdef.npz").touch()
    fv.WholeRunStudy(train.sizes, Y, KEY, checkpoint=tmp_path)
    assert not killed.exists()
    next(tmp_path.glob("training-*")).write_bytes(b"PK")
    with pytest.raises(fv.InputError, match=r"cannot read .*training-"):
        reopened()


@pytest.mark.parametrize("count", [6, 20])
@pytest.mark.slow
def test_coalitions_that_were_not_asked_for_are_used_and_charged(count):
    train = Learner(count)
    plain = fv.whole_run_shapley(train, train.sizes, Y, KEY, 2)
    study = fv.WholeRunStudy(train.sizes, Y, KEY, trainings=5)
    for members in (np.arange(count) < count // 2, np.arange(count) % 2 == 0):
        study.tell(members, train(members))
    train.calls.clear()
    found = study.run(train)
    assert 4.5 < study.spent <= 5 and found.evaluations == len(train.calls) + 2
    assert found.info["stderr_stand_in"].sum() < plain.info["stderr_stand_in"].sum()


def boom(outputs):
    raise RuntimeError("out of memory")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (boom, "train raised RuntimeError: out of memory"),
        (lambda z: z * np.nan, "NaN"),
        (lambda z: z + np.inf, "infinity"),
        (lambda z: z[:, :2], r"shape \(300, 2\), not \(300, 3\)"),
        (lambda z: z[1:], r"shape \(299, 3\)"),
        (lambda z: None, r"shape \(\)"),
        (lambda z: {"logits": z}, "not one array"),
    ],
)
def test_a_failed_training_is_named_and_the_finished_ones_are_kept(spoil, cause):
    train = Learner(4)

    def failing(members):
        return spoil(train(members)) if members.tolist() == [0, 0, 1, 0] else train(members)

    with pytest.raises(fv.TrainingError, match=rf"coalition \['c'\].*{cause}.*\(3\) are kept") as e:
        fv.whole_run_shapley(failing, train.sizes, Y, KEY, 2, ids="abcd")
    train.calls.clear()
    found = e.value.study.run(train)
    assert len(train.calls) == 2 and e.value.members.tolist() == [0, 0, 1, 0]
    close(found.values, fv.whole_run_shapley(train, train.sizes, Y, KEY, 2).values)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"trainings": 1.99}, "at least 2"),
        ({"trainings": np.nan}, "at least 2"),
        ({"sizes": [1] * 201}, "limited to 200"),
        ({"sizes": [1] * 17, "trainings": np.inf}, "limited to 16"),
        ({"sizes": [1, -1]}, "sizes must be"),
        ({"outputs": "labels"}, "outputs must be one of"),
        ({"outputs": "values"}, "pass metric=fv.r_squared"),
        ({"metric": fv.r_squared, "outputs": "logits"}, 'outputs="values"'),
        ({"metric": "accuracy"}, "metric is a function"),
        ({"y_val": Y + 0.5}, "class numbers"),
        ({"y_val": Y.astype(str)}, "number the classes"),
        ({"y_val": Y * np.nan}, "not finite"),
        ({"y_val": 0 * Y, "metric": fv.auroc}, "two classes"),
        ({"baseline": np.zeros(3)}, "pass start="),
        ({"start": np.zeros((5, 3))}, "the starting model"),
        ({"ids": "abc"}, "2 sizes but 3 ids"),
    ],
)
def test_bad_input_is_refused_before_any_training(change, message):
    train = Learner(2)
    with pytest.raises(fv.InputError, match=message):
        fv.whole_run_shapley(train, **{"sizes": [1, 1], "y_val": Y, "key": KEY} | change)
    assert not train.calls


def test_outputs_of_the_wrong_kind_are_noticed():
    train = Learner(2)
    with pytest.raises(fv.TrainingError, match="sum to 1"):
        fv.whole_run_shapley(train, train.sizes, Y, KEY, outputs="probabilities")


@pytest.mark.slow
def test_a_class_that_a_model_rules_out():
    train = Learner(4)

    def logits(members):
        return log_softmax(train(members) - np.array([0, 0, 0 if members[0] else np.inf]), 1)

    found = [
        fv.whole_run_shapley(logits, train.sizes, Y, KEY, 3),
        fv.whole_run_shapley(
            lambda m: np.exp(logits(m)), train.sizes, Y, KEY, 3, outputs="probabilities"
        ),
    ]
    close(found[0].values, found[1].values, 1e-3)
    assert found[0].values.argmax() == 0
    with pytest.raises(
        fv.TrainingError, match=r"coalition \[1\]: the metric of its outputs is -inf"
    ):
        fv.whole_run_shapley(logits, train.sizes, Y, KEY, 3, fv.negative_loss)
