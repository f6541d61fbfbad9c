"""The study scripts, at the smallest size that still shows their point."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

pytestmark = pytest.mark.slow


SCRIPTS = Path(__file__).parents[1] / "experiments"


@pytest.fixture
def run(tmp_path, monkeypatch, interrupted):
    def script(name, flags, table):
        """The table of a run that is stopped and resumed."""
        more = ["--out", str(tmp_path), "--resume"]
        monkeypatch.setattr(sys, "argv", [name, *flags.split(), *more, "--save-every", "0"])
        with interrupted(2):
            runpy.run_path(str(SCRIPTS / name), run_name="__main__")
        del sys.argv[-2:]
        runpy.run_path(str(SCRIPTS / name), run_name="__main__")
        return pd.read_csv(tmp_path / table)

    return script


def test_fidelity(run):
    flags = "--gammas 1 --rounds 1 --late 1 --repeats 1 --samples 1000"
    summary = run("fidelity.py", flags, "summary.csv").set_index(["method", "budget"])
    surrogate, duo = summary.loc["surrogate", "refine=0"], summary.loc["duo", "default"]
    assert surrogate["evaluations"] == duo["evaluations"] == 22
    assert surrogate["median_error"] < duo["median_error"] / 5


def test_pricing(run):
    flags = "--users 4 --rounds 6 --samples 200 --depth 3 --rank 2 --subspace 4 --budget 10"
    prices = run("pricing.py", flags, "prices.csv")
    paid = prices.groupby("round")["payout"].sum()
    np.testing.assert_allclose(paid[paid > 0], 10, rtol=1e-5)
    early = prices[prices["client"] == "early"]
    assert early["present"].tolist() == [1, 0, 0, 0, 0, 0]
    assert (early["price"] != 0).tolist() == [True] * 3 + [False] * 3


def test_ripple_fidelity(run, tmp_path):
    flags = "--users 2 --rounds 2 --samples 100 --rank 2 --subspace 4 --repeats 1 --removals 20"
    summary = run(
        "ripple_fidelity.py", f"{flags} --no-sweeps --subsets 20 --no-published", "summary.csv"
    ).set_index("method")
    assert summary.loc["exact influence, trajectory", "spearman"] > 0.9
    assert summary.loc["exact influence, trajectory", "lds"] > 0.9 > summary.loc["own loss", "lds"]
    pruning = pd.read_csv(tmp_path / "pruning.csv").set_index("removed")["test_loss"]
    assert pruning["exact influence, final"] < pruning["random"]


def test_payouts(tmp_path, monkeypatch):
    flags = "--parts exact large gaming --learners regression --scenarios sizes --users 4 "
    flags += f"--large-users 5 --rounds 3 --samples 300 --out {tmp_path}"
    monkeypatch.setattr(sys, "argv", ["payouts.py", *flags.split()])
    runpy.run_path(str(SCRIPTS / "payouts.py"), run_name="__main__")
    for part, cost in {"exact": 10, "large": 20}.items():
        found = pd.read_csv(tmp_path / f"{part}.csv").set_index(["method", "trainings"])[
            "misplaced"
        ]
        assert found["whole-run", cost] < 0.01 < found["whole-run", 2] < found["equal shares", 0]
    assert len(pd.read_csv(tmp_path / "gaming.csv").dropna(subset="gain")) == 3


def test_the_reference_is_unbiased_and_knows_its_error():
    from common.reference import reference

    needs = np.linspace(0.1, 1, 10)
    truth = np.cumsum(0.1 / np.arange(10, 0, -1))  # The airport game's closed form.
    rngs = map(np.random.default_rng, range(200))
    found = [reference(lambda masks: (masks * needs).max(1), 10, 50, rng) for rng in rngs]
    values, covariances = map(np.array, zip(*found, strict=True))
    assert (abs(values.mean(0) - truth) < 4 * values.std(0) / 200**0.5).all()
    assert np.trace(covariances.mean(0)) == pytest.approx(values.var(0).sum(), rel=0.25)
