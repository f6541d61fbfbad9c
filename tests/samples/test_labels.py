import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import log_softmax

import fedjax_value as fv
from fedjax_value.reports.scores import auc
from fedjax_value.samples.labels import log_odds, neighbours_votes
from tests.toys import close

KEY = jax.random.key(0)


def linear(w, x):
    return x @ w


FED = fv.fedavg(linear, learning_rate=0.3, batch_size=20, local_epochs=2)


def blobs(noise=0):
    """240 rows of four classes, with columns of pure `noise` that let a model memorise."""
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=240)
    return np.c_[rng.normal(np.eye(4)[y], 0.25), 0.15 * rng.normal(size=(240, noise))], y


def scored(x, y, rounds=4, fed=FED, columns=4):
    clients = fv.Clients.from_arrays(zip(np.split(x, 4), np.split(y, 4), strict=True), [*"abcd"])
    return fv.label_scores(fed, np.zeros((x.shape[1], columns)), clients, KEY, rounds), clients


def test_wrong_labels_are_counted_and_put_right_and_the_model_is_that_of_plain_training():
    x, truth = blobs()
    y, bad = fv.flip_labels(KEY, truth, 0.1)
    found, clients = scored(x, y)
    assert auc(found.values, bad) > 0.99 and abs(found.worth_checking - 24) <= 3
    assert (found.suggested == truth)[bad].mean() > 0.9
    assert scored(x, truth)[0].worth_checking <= 3
    trained = fv.simulate(FED, np.zeros((4, 4)), clients, KEY, rounds=4).params
    assert (found.params == trained).all()
    close(found.loss, -log_softmax(x @ np.asarray(trained), 1)[range(240), y])
    table = found.table()
    assert table.loc[61, ["client", "row", "label"]].tolist() == ["b", 1, y[61]]
    assert table["check"].equals(table["suggested"] != table["label"])
    assert f"{found.worth_checking} of 240 labels" in repr(found)


@pytest.mark.slow
def test_labels_that_the_last_model_has_memorised_are_still_found():
    x, truth = blobs(noise=400)
    bad = np.arange(240) % 10 == 0
    found, _ = scored(x, (truth + bad) % 4, rounds=100)
    assert (found.loss[bad] < np.log(2)).mean() > 0.7  # It gives most of them as it was told.
    assert auc(found.values, bad) > 0.98 and bad[found.suspects].sum() >= 12


def test_a_client_whose_labels_agree_with_each_other_but_are_all_wrong_is_found():
    x, truth = blobs()
    bad = np.arange(240) >= 180
    assert bad[scored(x, (truth + bad) % 4)[0].suspects].sum() > 55


def test_a_class_that_the_model_never_predicts_is_not_taken_for_wrong():
    rng = np.random.default_rng(0)
    truth = np.r_[np.full(12, 3), rng.integers(3, size=288)]
    x = rng.normal(np.eye(4)[truth], 0.2) + (truth == 3)[:, None] * np.eye(4)[0]
    logits, bad = 4 * x - [0, 0, 0, 4], np.arange(300) % 20 == 19
    y, owners = np.where(bad, (truth + 1) % 3, truth), np.arange(300) // 60
    assert (logits.argmax(1) != 3).mean() > 0.98
    logits -= logits.mean(1, keepdims=True)
    votes = [neighbours_votes(logits[own], x[own], y[own]) for own in np.split(np.arange(300), 5)]
    suggested = log_odds(logits, y, owners, np.concatenate(votes)).argmax(1)
    assert (suggested[:12] == 3).all() and (suggested == truth)[bad].mean() > 0.9


def test_the_votes_are_those_of_a_regression_that_is_fitted_without_each_row():
    rng = np.random.default_rng(0)
    logits, x, y = rng.normal(size=(9, 3)), rng.normal(size=(9, 5)), rng.integers(3, size=9)
    squares = [cdist(part, part, "sqeuclidean") for part in (logits, x)]
    kernel = np.exp(-3 * np.mean([part / part.mean() for part in squares], 0))
    votes = neighbours_votes(logits, {"x": x, "tokens": y[:, None]}, y)
    for row in range(9):
        rest = np.arange(9) != row
        weights = np.linalg.solve(kernel[rest][:, rest] + 0.5 * np.eye(8), np.eye(3)[y[rest]])
        close(votes[row], kernel[row, rest] @ weights, 1e-4)


@pytest.mark.slow
def test_one_logit_a_column_of_labels_ignored_rows_and_an_empty_client():
    x, truth = blobs()
    x, y = x - x.mean(0), (truth < 2) * 1
    y[5], y[6:8] = 1 - y[5], -100
    parts = [(x[a:b], y[a:b, None]) for a, b in [(0, 120), (0, 0), (120, 121), (121, 240)]]
    with pytest.warns(fv.ValuationWarning, match="no samples"):
        found = fv.label_scores(FED, np.zeros((4, 1)), fv.Clients.from_arrays(parts), KEY, 3)
    assert found.suspects[0] == 5 and found.suggested[5] == 1 - y[5]
    assert (found.values[6:8] == found.values.max()).all() and found.suggested[6] == -100


@pytest.mark.slow
def test_a_regression_s_outlier_is_found_and_nothing_is_suggested():
    x, _ = blobs()
    y = x.sum(1) + 3 * (np.arange(240) == 9) + np.random.default_rng(1).normal(0, 0.1, 240)
    found, _ = scored(x, y, fed=fv.fedavg(linear, loss=fv.squared_error), rounds=8, columns=1)
    assert found.suspects.tolist() == [9] and "suggested" not in found.table()


@pytest.mark.parametrize("rate", [1e3, 1e30])
@pytest.mark.slow
def test_a_run_that_diverged_gives_a_warning_and_no_ranking(rate, tmp_path):
    fed = fv.fedavg(lambda w, x: x @ jnp.square(w + 1), learning_rate=rate)
    with pytest.warns(fv.ValuationWarning) as said:
        found, _ = scored(*blobs(), rounds=2, fed=fed)
    assert "diverged" in str(said[-1].message) and found.diverged
    assert found.table()["rank"].isna().all() and not len(found.suspects)
    assert "Training diverged" in found.report(tmp_path).read_text(encoding="utf-8")
