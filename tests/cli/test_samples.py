import json
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import fedjax_value as fv
from fedjax_value import cli
from fedjax_value.cli import user_models
from tests.toys import close

FLAGS = "samples --model mine:apply --checkpoints saved --clients data --validation held.npz"
FLAGS += " --learning-rate 0.05 --batch-size 10 --local-epochs 1 --out out"


def apply(params, x):
    return x.reshape(len(x), -1) @ params["w"]


@pytest.fixture(scope="module")
def run():
    """Two clients with small images, of which one is bright on the wrong side."""
    y = np.arange(60) % 2
    x = np.random.default_rng(0).normal((np.arange(8) // 4 == y[:, None, None]), 0.3, (60, 8, 8))
    y[7] = 1 - y[7]
    data = {"north": (x[:20], y[:20]), "south": (x[20:40], y[20:40])}
    fed, first = (
        fv.fedavg(apply, learning_rate=0.05, local_epochs=1),
        {"w": np.zeros((64, 2), "f4")},
    )
    start = fed, first, fv.Clients.from_arrays(data.values()), jax.random.key(0)
    history = fv.simulate(*start, rounds=3, on_round=lambda report: report.state.params).history
    return [first, *(entry.notes for entry in history)], data, (x[40:], y[40:])


@pytest.fixture(autouse=True)
def files(run, elsewhere, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setitem(sys.modules, "mine", sys.modules[__name__])
    for folder in ("saved", "data"):
        Path(folder).mkdir()
    for number, params in enumerate(run[0]):
        np.savez(f"saved/step-{5 * number}.npz", **params)
    for name, (x, y) in {**run[1], "../held": run[2]}.items():
        np.savez(f"data/{name}.npz", x=x, y=y)


@pytest.mark.slow
def test_the_files_have_the_values_of_the_call_and_the_page_has_pictures(run, rendered):
    Path("groups.csv").write_text("row,group\n1,=odd\n3,=odd\n")
    Path("cohorts.csv").write_text(
        "round,client\n" + "".join(f"{n},north\n{n},south\n" for n in "012")
    )
    more = "--rows 2 --groups groups.csv --cohorts cohorts.csv --class-names left right"
    cli.main([*FLAGS.split(), *more.split()])
    groups = {"row 2": [2], "=odd": [1, 3]}
    truth = fv.value_samples(
        apply, *run, learning_rate=0.05, batch_size=10, local_epochs=1, groups=groups
    )
    found = pd.read_csv("out/samples.csv")
    close(found["value"].to_numpy(), truth.values)
    close(found["value for =odd"].to_numpy(), truth.by_group["=odd"])
    assert found.loc[found["rank"].idxmax(), ["client", "row"]].tolist() == ["north", 7]
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert "data:image/png" in page and "labelled <bdi>left</bdi>" in page
    assert "causes.png" in json.loads(Path("out/run.json").read_text())["files"]


@pytest.mark.slow
def test_a_client_values_its_own_file_alone(run):
    np.savez("saved/best.npz", **run[0][2])
    Path("sizes.csv").write_text("client,samples\nnorth,20\nsouth,20\n")
    cli.main([*FLAGS.split(), "--clients", "data/north.npz", "--sizes", "sizes.csv"])
    found = pd.read_csv("out/samples.csv")
    assert len(found) == 20 and found["value"].idxmin() == 7


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda: Path("saved/step-10.npz").unlink(), "checkpoint 10 is missing from saved"),
        (lambda: np.savez("saved/step-5.npz", w=np.ones(3)), "step-5.npz has shape (3,) at w"),
        (lambda: Path("saved/step-5.npz").write_text("?"), "step-5.npz"),
        (lambda: np.savez("saved/final.npz", w=np.ones((64, 2))), "final.npz has no number"),
        (lambda: Path("data/east.csv").write_text("a,b"), "east.csv is no .npz"),
        (lambda: Path("data/east.txt").write_text("Words"), "needs a Hugging Face --model"),
        (lambda: np.savez("held.npz", x=np.ones((2, 3)), y=[0, 1]), "the model fails on its x"),
    ],
)
def test_bad_files_get_one_line(spoil, message, capsys):
    spoil()
    with pytest.raises(SystemExit):
        cli.main(FLAGS.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not Path("out/run.json").exists()


def test_the_rate_the_batch_size_and_the_epochs_are_required(run, capsys):
    with pytest.raises(TypeError, match="'learning_rate', 'batch_size', and 'local_epochs'"):
        fv.value_samples(apply, *run)
    with pytest.raises(SystemExit):
        cli.main(FLAGS.replace(" --local-epochs 1", "").split())
    assert "--local-epochs" in capsys.readouterr().err


def test_lines_of_text_are_padded_cut_and_labelled_with_the_next_token(monkeypatch, capsys):
    def tokenizer(lines, verbose):
        return {"input_ids": [[*line.encode()] for line in lines]}

    tokenizer.decode = lambda ids: bytes(ids.tolist()).decode()
    monkeypatch.setattr(user_models, "_opened", lambda *_: ("ab\n \nabcdef\n", tokenizer, 3))
    (x, y), text = user_models.lines("", None, Path("own.txt"))
    assert y.tolist() == [[98, -100, -100], [98, 99, 100]] and "1 lines" in capsys.readouterr().err
    assert [text({key: x[key][row] for key in x}) for row in (0, 1)] == ["ab", "abc"]
