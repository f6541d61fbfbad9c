"""A PyTorch module against its JAX twin, in Python and from files."""

import copy
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import fedjax_value as fv
from fedjax_value import cli
from fedjax_value.core import labels
from fedjax_value.games import mixture
from tests.toys import VALIDATION, brute_shapley, close

torch = pytest.importorskip("torch")
nn = torch.nn

SIZES = {"a": 30, "b": 20, "c": 10}


def network():
    layers = nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Dropout(0.5), nn.Linear(5, 3)
    return nn.Sequential(*layers)


def twin(p, x):
    h = x @ p["0.weight"].T + p["0.bias"] - p["1.running_mean"]
    h = h / jnp.sqrt(p["1.running_var"] + 1e-5) * p["1.weight"] + p["1.bias"]
    return jnp.tanh(h) @ p["4.weight"].T + p["4.bias"]


def trained(build=network):
    """A module, and each client's state dict."""
    torch.manual_seed(0)
    module, after = build(), {}
    for name in SIZES:
        state = copy.deepcopy(module).state_dict()
        for tensor in state.values():
            tensor += 0.4 * torch.rand_like(tensor) - 0.2 if tensor.is_floating_point() else 1
        after[name] = state
    return module, after


def brute(module, after, score):
    """By PyTorch alone."""

    def value(members):
        model, names = copy.deepcopy(module).eval(), [[*SIZES][i] for i in members]
        total = sum(SIZES[name] for name in names)
        mean = {k: sum(SIZES[n] / total * after[n][k] for n in names) for k in after["a"] if names}
        model.load_state_dict(mean, strict=False)
        with torch.no_grad():
            return float(score(model))

    return brute_shapley(value, 3)


def negative_loss(model):
    x, y = map(torch.tensor, VALIDATION)
    return -nn.functional.cross_entropy(model(x), y.long())


@pytest.mark.parametrize("method", ["duo", "surrogate", "path", "alignment", "fitted"])
@pytest.mark.slow
def test_it_equals_its_twin_and_is_left_as_it_was(method):
    module, after = trained()
    module[2].eval()
    before, modes = copy.deepcopy(module.state_dict()), [m.training for m in module.modules()]
    rest = after, SIZES, tuple(map(torch.tensor, VALIDATION)), method, fv.negative_loss
    found = fv.value_round(module, module, *rest, execution=fv.Execution(rows=20)).values
    close(found, fv.value_round(twin, before, *rest).values, 1e-4)
    assert modes == [m.training for m in module.modules()]
    assert all(torch.equal(before[key], tensor) for key, tensor in module.state_dict().items())
    assert all(p.grad is None and p.requires_grad for p in module.parameters())


class Tiny(nn.Module):
    """A language model with tied weights, in Hugging Face's manner."""

    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(70, 4), nn.Linear(4, 4)
        self.head = nn.Linear(4, 70, bias=False)
        self.head.weight = self.table.weight

    def forward(self, input_ids, attention_mask):
        return {"logits": self.head(self.mix(self.table(input_ids) * attention_mask[..., None]))}


@pytest.mark.slow
def test_tokens_with_tied_weights_a_prefix_and_reduced_outputs(monkeypatch):
    monkeypatch.setattr(mixture, "_MOST_OUTPUTS", 100)
    module, after = trained(Tiny)
    ids, mask = torch.randint(70, (6, 9)), torch.arange(8) < torch.arange(3, 9)[:, None]
    x, y = {"input_ids": ids[:, :-1], "attention_mask": mask}, ids[:, 1:].where(mask, -100)
    truth = brute(module, after, lambda m: -nn.functional.cross_entropy(m(**x)["logits"].mT, y))
    sent = {n: {f"module.{k}": s[k] for k in s if k != "table.weight"} for n, s in after.items()}

    def values(method, **options):
        problem = module, module.state_dict(), sent, SIZES, (x, y), method, fv.negative_loss
        return fv.value_round(*problem, **options).values

    close(values("exact"), truth)
    close(values("surrogate", execution=fv.Execution(memory=200_000)), truth)
    close(values("path").sum(), truth.sum())


@pytest.mark.parametrize("top_k", [0, 3])
@pytest.mark.slow
def test_logit_gaps_are_those_of_jax_with_ties_masks_and_padding(top_k, monkeypatch):
    from fedjax_value.models import torch as backend

    monkeypatch.setattr(backend, "_CPU_BLOCK", 50)
    rng, table = np.random.default_rng(0), nn.Embedding(120, 6)
    z, y = rng.integers(3, size=(120, 6)).astype("f4"), rng.integers(-1, 5, size=(30, 4))
    z[:, 5], z[:9, 1:], y[:3] = -np.inf, -np.inf, 0
    ids = np.arange(120).reshape(30, 4)
    found, top = backend.Network(table).logit_gaps({"weight": z}, ids, y, top_k)
    close(found, labels.logit_gaps(z[ids], y, top))
    close(found, labels.logit_gaps(z[ids], y, labels.top_classes(z[ids], y, top_k)))
    close(labels.gap_accuracy(found, y), (z[ids].argmax(-1) == y)[y >= 0].mean())


@pytest.mark.parametrize("memory", [None, 200_000])
@pytest.mark.slow
def test_no_coalition_is_run_twice(memory):
    (module, after), ids, rows = trained(Tiny), torch.randint(70, (6, 9)), []
    module.head.register_forward_hook(lambda _, x, z: rows.append(len(z)))
    x = {"input_ids": ids[:, :-1], "attention_mask": torch.ones(6, 8)}
    problem = module, module, after, SIZES, (x, ids[:, 1:]), "surrogate", fv.negative_loss
    found = fv.value_round(*problem, execution=fv.Execution(memory=memory))
    assert rows.count(6) == found.estimate.evaluations == 8


def test_half_precision_files_and_modules_are_mixed_in_float32():
    module, after = trained(lambda: nn.Linear(4, 3).bfloat16())
    rest = after, SIZES, VALIDATION, "exact", fv.negative_loss
    wide = copy.deepcopy(module).float()
    floats = {name: {k: t.float() for k, t in state.items()} for name, state in after.items()}
    for model in wide, module:
        close(fv.value_round(model, module, *rest).values, brute(wide, floats, negative_loss))
    assert module.weight.dtype == torch.bfloat16


@pytest.mark.slow
def test_files_as_people_save_them(tmp_path, monkeypatch, capsys):
    save = pytest.importorskip("safetensors.torch").save_file
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    module, after = trained()
    torch.save({"epoch": 3, "state_dict": module.state_dict()}, "global.pt")
    for folder in "clients/b", "clients/c":
        Path(folder).mkdir(parents=True)
    torch.save({f"module.{key}": tensor for key, tensor in after["a"].items()}, "clients/a.PTH")
    torch.save(after["b"], "clients/b/pytorch_model.bin")
    torch.save(Path(), "clients/b/training_args.bin")
    for i, keys in enumerate(np.array_split([*after["c"]], 2), 1):
        save({k: after["c"][k] for k in keys}, f"clients/c/model-0000{i}-of-00002.safetensors")
    Path("sizes.csv").write_text("client,samples\na,30\nb,20\nc,10\n")
    np.savez("val.npz", x=VALIDATION[0], y=VALIDATION[1])
    flags = "score --model tests.games.test_torch:network --global-model global.pt --out out "
    flags += "--clients clients --sizes sizes.csv --validation val.npz --overwrite "
    flags += "--metric fedjax_value:negative_loss"
    cli.main(flags.split())
    close(pd.read_csv("out/values.csv")["total"], brute(module, after, negative_loss))

    def refused(message):
        with pytest.raises(SystemExit):
            cli.main(flags.split())
        assert message in capsys.readouterr().err

    torch.save(module, "clients/a.PTH")
    refused("a.PTH is damaged, or is a pickle of more than tensors")
    Path("clients/c/model-00002-of-00002.safetensors").unlink()
    refused("holds 1 of the model's 2 shards")
    Path("clients/a.PTH").rename("clients/a.h5")
    refused("a.h5 is no model")
