"""Modules that change as they run, and saved models that are not what they seem."""

import copy

import numpy as np
import pytest
from flax import nnx

import fedjax_value as fv
from tests.toys import VALIDATION, brute_shapley, close

torch = pytest.importorskip("torch")
nn = torch.nn

SIZES = {"a": 30, "b": 20, "c": 10}
X, Y = torch.tensor(VALIDATION[0]), torch.tensor(VALIDATION[1]).long()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def trained(module):
    """One step on labels of its own, in place."""
    module.zero_grad()
    nn.functional.cross_entropy(module(X), torch.randint(3, Y.shape)).backward()
    torch.optim.SGD(module.parameters(), 1.0).step()
    return module


def state(module):
    return copy.deepcopy(module.state_dict())


def mean(states, members=range(3)):
    shares = {name: size for i, (name, size) in enumerate(SIZES.items()) if i in members}
    total = sum(shares.values())
    return {k: sum(n / total * states[name][k] for name, n in shares.items()) for k in states["a"]}


def truth(module, after):
    def value(members):
        model = copy.deepcopy(module)
        model.load_state_dict(mean(after, members) if members else {}, strict=False)
        return -nn.functional.cross_entropy(model(X), Y).item()

    return brute_shapley(value, 3)


def values(module, before, after, method="exact", **options):
    problem = module, before, after, SIZES, (X, Y), method, fv.negative_loss
    return fv.value_round(*problem, **options).values


class Restless(nn.Linear):
    """It writes to a weight, to a buffer and to a cache."""

    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("gain", torch.ones(()))
        self.cache = {}

    def forward(self, x):
        self.weight.data.mul_(0.8)
        self.bias.data = self.bias.data.clamp(-0.1, 0.1)
        self.gain += 1
        return self.gain * x @ self.weight.T + self.cache.setdefault("bias", 1 * self.bias)


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [(), ("weight", "gain")])
def test_a_layer_that_changes_itself(frozen):
    module = Restless()
    before = state(module)
    after = {
        name: {k: t + torch.randn_like(t) / 3 for k, t in before.items() if k not in frozen}
        for name in SIZES
    }
    sent = copy.deepcopy(after)
    close(values(module, module, after, execution=fv.Execution(rows=10)), truth(module, after))
    values(module, module, after, "path")
    torch.testing.assert_close((module.state_dict(), after), (before, sent), rtol=0, atol=0)
    assert module.cache == {}


def test_a_function_on_the_host_that_writes_to_its_parameters():
    def apply(params, x):
        params["weight"] *= 2
        return np.asarray(x) @ params["weight"].T + params["bias"]

    module, after = nn.Linear(4, 3), {name: {"bias": torch.randn(3)} for name in SIZES}
    found = values(apply, module.state_dict(), after, host=True)
    module.weight.data *= 2
    close(found, truth(module, after))


@pytest.mark.slow
def test_a_batch_norm_without_running_statistics_sees_all_the_rows(monkeypatch):
    monkeypatch.setattr("fedjax_value.games.torch._MOST_ROWS", 10)
    module = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3, track_running_stats=False))
    after = {name: state(trained(copy.deepcopy(module))) for name in SIZES}
    close(values(module, module, after), truth(module, after))


def test_a_module_that_ends_in_a_softmax_is_refused():
    module = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Softmax(1))
    with pytest.raises(fv.InputError, match="ends in a softmax"):
        values(module, module, {name: state(module) for name in SIZES})


@pytest.mark.parametrize(
    "view",
    [
        nn.Module.state_dict,
        lambda module: module,
        lambda module: {k: t.numpy() for k, t in module.state_dict().items()},
    ],
)
def test_views_of_a_module_that_was_reused_are_refused(view):
    module = nn.Linear(4, 3)
    before = state(module)
    after = {name: view(trained(module)) for name in SIZES}
    for start in before, view(module):
        with pytest.raises(fv.InputError, match="share their memory"):
            values(module, start, after)


def test_so_are_those_of_an_nnx_module():
    module = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
    before = nnx.clone(module)
    module.bias[...] += 1
    with pytest.raises(fv.InputError, match="share their memory"):
        values(module, before, dict.fromkeys(SIZES, module))


def test_a_global_model_that_was_overwritten_is_refused():
    module = nn.Linear(4, 3)
    before, after = module.state_dict(), {name: state(trained(module)) for name in SIZES}
    with pytest.raises(fv.InputError, match="the last client trained"):
        values(module, before, after)
    module.load_state_dict(mean(after))
    with pytest.raises(fv.InputError, match="already the mean"):
        values(module, before, after)


def test_twins_an_idle_client_and_a_shared_frozen_weight_are_not():
    module = nn.Linear(4, 3)
    own = module.state_dict() | {"bias": torch.randn(3)}
    after = {"a": own, "b": own, "c": module.state_dict()}
    for before in module, state(module):
        close(values(module, before, after), truth(module, after))


class Adapted(nn.Linear):
    """As in loralib, `eval()` merges the adapter into the weight."""

    def __init__(self, scaling=2.0):
        super().__init__(4, 3, bias=False)
        self.weight.requires_grad, self.scaling, self.merged = False, scaling, False
        self.lora_A, self.lora_B = nn.Parameter(torch.randn(1, 4)), nn.Parameter(torch.zeros(3, 1))

    def change(self):
        return self.scaling * self.lora_B @ self.lora_A

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += (-1 if mode else 1) * self.change().detach()
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return x @ (self.weight + (0 if self.merged else self.change())).T


def test_merged_adapters_are_refused():
    module = Adapted()
    clients = {name: trained(copy.deepcopy(module)).eval() for name in SIZES}
    with pytest.raises(fv.InputError, match=r"eval\(\) merges adapters"):
        values(module, module, {name: state(own) for name, own in clients.items()})
    after = {name: state(own.train()) for name, own in clients.items()}
    close(values(module, module, after), truth(module, after))
    with pytest.raises(fv.InputError, match="are merged"):
        values(module.eval(), module, after)


def test_a_client_s_module_has_its_own_scale():
    module, base = Adapted(), nn.Linear(4, 3, bias=False)
    base.weight.data, after = module.weight.data, {}
    for name, scaling in zip(SIZES, (2, 0.5, 3), strict=True):
        (own := copy.deepcopy(module)).scaling = scaling
        after[name] = trained(own)
    merged = {name: {"weight": own.weight + own.change()} for name, own in after.items()}
    close(values(module, module, after, lora="products"), truth(base, merged), 1e-4)
    with pytest.raises(fv.InputError, match=r"'b' scales lora_B by 0\.5"):
        values(module, module, after)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"lora_alpha": 3},
        {"use_rslora": True},
        {"alpha_pattern": {"1": 5}, "rank_pattern": {"0": 3}},
    ],
)
def test_a_folder_s_scales_are_peft_s(settings, tmp_path):
    from fedjax_value.data.sources.weights import load_weights
    from fedjax_value.models.lora import scales_of
    from fedjax_value.models.saved import renamed

    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["0", "1"], **settings)
    model = peft.get_peft_model(nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 3)), config)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    own = scales_of(model)
    assert renamed("it", scales_of(load_weights(tmp_path)), own) == pytest.approx(own)
    assert np.allclose(
        [*own.values()], [part.scaling["default"] for part in model.base_model.model]
    )
