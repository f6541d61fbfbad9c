from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedjax_value as fv
from fedjax_value import cli
from fedjax_value.reports.scores import auc


@pytest.mark.slow
def test_a_run_writes_consistent_files_and_finds_flipped_labels(rendered, tmp_path):
    flags = "--users 4 --rounds 4 --samples 600 --depth 3 --rank 5 --subspace 8 --gamma 10"
    cli.main(["ripple", *flags.split(), "--out", str(tmp_path)])
    samples, values = (pd.read_csv(tmp_path / f"{name}.csv") for name in ("samples", "values"))
    assert list(samples) == ["client", "sample", "label", "corrupted", "drop", "ripple", "value"]
    changed = fv.load_dataset().y_train[samples["sample"]] != samples["label"]
    assert (changed == samples["corrupted"]).all() and changed.sum() == 60
    np.testing.assert_allclose(samples.groupby("client")["value"].sum(), values["total"], rtol=1e-3)
    assert auc(samples["value"], changed) > 0.7  # Chance gives 0.5 ± 0.04.
    labels, page = (
        pd.read_csv(tmp_path / "labels.csv"),
        (tmp_path / "report.html").read_text("utf-8"),
    )
    assert auc(labels["score"], changed) > auc(-labels["loss"], changed) > 0.85
    assert f"<strong>{auc(-labels['loss'], changed):.3f}</strong> by own loss" in page
    assert f"{(labels['suggested'] != labels['label']).sum()} of the 600 labels" in page
    best = samples.nlargest(1, "value")["label"].item()
    assert f"<td>{fv.load_dataset().class_names[best]}</td>" in page
    assert values["noisy"].isna().all()
    assert {"samples.png", "detection.png", "images.png"} < {p.name for p in tmp_path.iterdir()}


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--variant paper", "--variant must be one of"),
        ("--flip 1.5", "--flip"),
        ("--participation 0", "--participation"),
        ("--budget 9", "whole-run"),
        ("--depth 0", "--depth"),
        ("--validation local", "is for --variant published"),
        ("--validation-share 0.0001", "leaves no validation rows"),
        ("--users 10001", "but there are 10000"),
    ],
)
def test_bad_input_gets_one_line(flags, message, capsys):
    with pytest.raises(SystemExit) as stop:
        cli.main(["ripple", *flags.split()])
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2 and message in line and not Path("runs").exists()


@pytest.mark.slow
def test_the_report_has_the_metric_and_the_validation_set(table, capsys):
    flags = "--data own.csv --rounds 3 --variant sweep --depth 2 --out out --metric macro-f1"
    cli.main(["ripple", *flags.split(), "--validation-rows", "150"])
    shown, page = capsys.readouterr(), Path("out/report.html").read_text(encoding="utf-8")
    assert "Test macro F1" in shown.out and "only 7 validation rows" in shown.err
    assert "7 rows" in page and "macro F1 went" in page


@pytest.mark.slow
def test_a_run_that_diverges_is_warned_of_and_ranks_nothing(tmp_path, capsys):
    flags = "--users 4 --rounds 4 --samples 600 --depth 3 --rank 5 --subspace 8 --gamma 10"
    cli.main(["ripple", *flags.split(), "--learning-rate", "30", "--out", str(tmp_path)])
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Training diverged" in page and "Least helpful" not in page and "in doubt" not in page
    assert "diverged" in capsys.readouterr().err
