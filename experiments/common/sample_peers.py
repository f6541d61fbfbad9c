"""Other libraries' sample values, in an environment of their own: arrays in, a value a row out.

    python -m venv peers && peers/bin/pip install pyDVL==0.10.0 kronfluence==1.0.1

A study calls `run`, which starts this file under that environment's Python. The peers see all the
rows in one place. Higher always means more helpful, so self-influence is negated.
"""

import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

KNN, OOB = "pyDVL KNN-Shapley", "pyDVL Data-OOB"
SELF, INFLUENCE = "kronfluence self-influence", "kronfluence influence"
NAMES = (KNN, OOB, SELF, INFLUENCE)

Arrays = Mapping[str, Any]

_NEIGHBOURS, _TREES = 5, 200
_HIDDEN, _EPOCHS, _BATCH, _RATE = 64, 20, 10, 0.01


def run(
    python: Path,
    training: tuple[Any, Any],
    validation: tuple[Any, Any],
    names: Sequence[str] = NAMES,
    *,
    seed: int = 0,
    mlp: Any = None,
) -> dict[str, tuple[np.ndarray, float]]:
    """By name, a peer's value for each training row, and the processor seconds that it took.

    kronfluence is given the trained parameters of an `fv.models.MLP`, as `mlp`. Without them it
    trains such a network on the pooled rows.
    """
    arrays = dict(zip(("x", "y", "x_val", "y_val"), (*training, *validation), strict=True))
    for number, layer in enumerate(mlp["params"].values() if mlp else ()):
        arrays |= {f"kernel{number}": layer["kernel"], f"bias{number}": layer["bias"]}
    with tempfile.TemporaryDirectory() as folder:
        question, answer = Path(folder, "question.npz"), Path(folder, "answer.npz")
        np.savez(question, seed=seed, **{key: np.asarray(a) for key, a in arrays.items()})
        subprocess.run([python, "-I", __file__, question, answer, *names], check=True)
        with np.load(answer) as found:
            return {name: (found[name], float(found[f"{name} seconds"])) for name in names}


def knn_shapley(data: Arrays) -> np.ndarray:
    """Exact Shapley values of a nearest-neighbour classifier (Jia et al., 2019), on the inputs."""
    from pydvl.valuation import Dataset, KNNShapleyValuation
    from sklearn.neighbors import KNeighborsClassifier

    validation = Dataset(data["x_val"], data["y_val"])
    method = KNNShapleyValuation(KNeighborsClassifier(_NEIGHBOURS), validation, progress=False)
    return _by_row(method.fit(Dataset(data["x"], data["y"])).result)


def data_oob(data: Arrays) -> np.ndarray:
    """How often the trees that never saw a row give its label (Kwon and Zou, 2023)."""
    from pydvl.valuation import DataOOBValuation, Dataset
    from sklearn.ensemble import RandomForestClassifier

    forest = RandomForestClassifier(_TREES, random_state=int(data["seed"]))
    forest.fit(data["x"], data["y"])
    return _by_row(DataOOBValuation(forest).fit(Dataset(data["x"], data["y"])).result)


def _by_row(result: Any) -> np.ndarray:
    return result.values[np.argsort(result.indices)]


def self_influence(data: Arrays) -> np.ndarray:
    """Minus each row's EK-FAC influence on its own loss (Grosse et al., 2023)."""
    return -_kronfluence(data, on_validation=False)


def influence(data: Arrays) -> np.ndarray:
    """Each row's EK-FAC influence on the mean validation loss."""
    return _kronfluence(data, on_validation=True) / (len(data["y"]) * len(data["y_val"]))


def _kronfluence(data: Arrays, on_validation: bool) -> np.ndarray:
    import torch
    from kronfluence import Analyzer, ScoreArguments, Task, prepare_model

    class Classification(Task):
        def compute_train_loss(self, batch: Any, model: Any, sample: bool = False) -> Any:
            logits, y = model(batch[0]), batch[1]
            if sample:
                y = torch.multinomial(logits.detach().softmax(1), 1)[:, 0]
            return torch.nn.functional.cross_entropy(logits, y, reduction="sum")

        def compute_measurement(self, batch: Any, model: Any) -> Any:
            return self.compute_train_loss(batch, model)

    torch.manual_seed(int(data["seed"]))
    training, validation = (
        torch.utils.data.TensorDataset(torch.tensor(data[x]), torch.tensor(data[y]).long())
        for x, y in (("x", "y"), ("x_val", "y_val"))
    )
    task = Classification()
    model = prepare_model(_network(data, training), task)
    with tempfile.TemporaryDirectory() as folder:
        analyzer = Analyzer("peer", model, task, cpu=True, disable_tqdm=True, output_dir=folder)
        analyzer.fit_all_factors("factors", training, per_device_batch_size=100)
        # A damping of None is the library's own rule: a tenth of each layer's mean eigenvalue.
        arguments = ScoreArguments(damping_factor=None, aggregate_query_gradients=on_validation)
        shared = {"train_dataset": training, "per_device_train_batch_size": 100}
        if on_validation:
            query = {"query_dataset": validation, "per_device_query_batch_size": 100}
            analyzer.compute_pairwise_scores(
                "s", "factors", score_args=arguments, **shared, **query
            )
            return analyzer.load_pairwise_scores("s")["all_modules"][0].numpy()
        analyzer.compute_self_scores("s", "factors", score_args=arguments, **shared)
        return analyzer.load_self_scores("s")["all_modules"].numpy()


def _network(data: Arrays, training: Any) -> Any:
    """The ReLU network that was given, or one that is trained here."""
    import torch

    kernels = [data[key] for key in sorted(data) if key.startswith("kernel")]
    classes = int(max(data["y"].max(), data["y_val"].max())) + 1
    shapes = [k.shape for k in kernels] or [(data["x"].shape[1], _HIDDEN), (_HIDDEN, classes)]
    layers = [torch.nn.Linear(*shape) for shape in shapes]
    model = torch.nn.Sequential(*[p for layer in layers for p in (torch.nn.ReLU(), layer)][1:])
    for number, kernel in enumerate(kernels):
        state = {"weight": kernel.T, "bias": data[f"bias{number}"]}
        layers[number].load_state_dict({key: torch.tensor(a) for key, a in state.items()})
    optimizer = torch.optim.SGD(model.parameters(), _RATE)
    for _ in range(0 if kernels else _EPOCHS):
        for x, y in torch.utils.data.DataLoader(training, _BATCH, shuffle=True):
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.eval()


PEERS: dict[str, Callable[[Arrays], np.ndarray]] = dict(
    zip(NAMES, (knn_shapley, data_oob, self_influence, influence), strict=True)
)


def main(question: str, answer: str, *names: str) -> None:
    """Read the arrays, and write each named peer's values."""
    data, found = dict(np.load(question)), {}
    data |= {key: data[key].reshape(len(data[key]), -1).astype("f4") for key in ("x", "x_val")}
    for name in names:
        __import__("pydvl.valuation" if name in (KNN, OOB) else "kronfluence")  # Not to be timed.
        began = time.process_time()
        found[name] = PEERS[name](data)
        found[f"{name} seconds"] = time.process_time() - began
    np.savez(answer, **found)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(*sys.argv[1:])
