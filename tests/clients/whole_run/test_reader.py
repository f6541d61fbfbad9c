"""Whole-run values from compact logits, against those from whole ones."""

import numpy as np
import pytest

import fedjax_value as fv
from fedjax_value.clients.whole_run import reader
from tests.toys import KEY, close

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::fedjax_value.ValuationWarning")]

RNG = np.random.default_rng(0)
X, TRUE = RNG.normal(size=(60, 6, 5)).astype("f4"), RNG.normal(size=(5, 70)).astype("f4")
Y = np.where(RNG.random((60, 6)) < 0.2, -100, (X @ TRUE + RNG.gumbel(size=(60, 6, 70))).argmax(-1))
OWN = (np.array([1, 0.7, 0.4, 0])[:, None, None] * TRUE + RNG.normal(size=(4, 5, 70)) / 2).astype(
    "f4"
)


def train(members):
    return lambda x: x @ OWN[members].mean(0)


@pytest.mark.parametrize("metric", [fv.accuracy, fv.negative_loss])
def test_a_model_is_reduced_slice_by_slice_and_its_study_resumes(metric, monkeypatch, tmp_path):
    def values(train, trainings, **options):
        return fv.whole_run_shapley(train, [1] * 4, Y, KEY, trainings, metric, x_val=X, **options)

    truth = values(train, 8)
    monkeypatch.setattr(reader, "_MOST_HELD", 0)
    monkeypatch.setattr(reader, "_MOST_ROWS", 30)
    rough = values(train, 3, checkpoint=tmp_path)
    assert np.linalg.norm(rough.values - truth.values) < 0.15 * np.linalg.norm(truth.values)
    close(values(pytest.fail, 3, checkpoint=tmp_path).values, rough.values)
    found = values(train, 8, checkpoint=tmp_path)
    close([found.values, found.stderr], [truth.values, truth.stderr], 1e-4)


def test_on_our_engine(monkeypatch):
    clients = fv.Clients.from_arrays([(X[:9], Y[:9]), (X[9:30], Y[9:30])])
    problem = fv.fedavg(lambda w, x: x @ w, learning_rate=1), OWN[3], clients, (X[30:], Y[30:]), KEY
    truth = fv.value_clients(*problem, 1, 2, fv.negative_loss, progress=False).values
    monkeypatch.setattr(reader, "_MOST_HELD", 0)
    close(fv.value_clients(*problem, 1, 2, fv.negative_loss, progress=False).values, truth, 1e-4)
