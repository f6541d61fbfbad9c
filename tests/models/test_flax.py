"""The adapters against the frameworks' own training steps, on batches with no padding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import fedjax_value as fv
from tests.toys import KEY, VALIDATION, close, federation

CLIENTS = federation([5, 7])
X, Y = CLIENTS.x, CLIENTS.y


class Linen(nn.Module):
    drop: float = 0.0

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(not train, momentum=0.5)(nn.Dense(6)(x))
        return nn.Dense(3)(nn.Dropout(self.drop, deterministic=not train)(jnp.tanh(x)))


class Nnx(nnx.Module):
    def __init__(self, drop=0.0):
        rngs = nnx.Rngs(0)
        self.first, self.norm = (
            nnx.Linear(4, 6, rngs=rngs),
            nnx.BatchNorm(6, momentum=0.5, rngs=rngs),
        )
        self.drop, self.last = nnx.Dropout(drop, rngs=rngs), nnx.Linear(6, 3, rngs=rngs)

    def __call__(self, x):
        return self.last(self.drop(jnp.tanh(self.norm(self.first(x)))))


def adapted(kind, drop=0.0):
    return (
        fv.from_nnx(Nnx(drop))
        if kind == "nnx"
        else (fv.from_linen(Linen(drop)), jax.jit(Linen().init)(KEY, X))
    )


def own_step(kind, params, x, y):
    """The first client's model after one step, and its outputs in evaluation."""
    if kind == "nnx":
        net = Nnx()
        slope = nnx.grad(lambda net: fv.cross_entropy(net(x), y).mean())(net)
        nnx.update(net, jax.tree.map(lambda p, g: p - 0.1 * g, nnx.state(net, nnx.Param), slope))
        net.eval()
        return net(VALIDATION[0])

    def loss(weights):
        z, stats = Linen().apply(params | {"params": weights}, x, True, mutable=["batch_stats"])
        return fv.cross_entropy(z, y).mean(), stats

    slope, stats = jax.grad(loss, has_aux=True)(params["params"])
    weights = jax.tree.map(lambda p, g: p - 0.1 * g, params["params"], slope)
    return Linen().apply({"params": weights, **stats}, VALIDATION[0])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_padding_stays_out_of_the_statistics_and_coalitions_use_the_running_ones(kind):
    model, params = adapted(kind)
    fed = fv.fedavg(model, learning_rate=0.1, batch_size=16, local_epochs=1)
    state, round = fed.step(fed.init(params, KEY), CLIENTS)
    game = fv.RoundGame(model, params, round.updates, round.sizes, VALIDATION)
    alone, both = game.outputs([[1, 0], [5 / 12, 7 / 12]])
    close(alone, jax.jit(own_step, static_argnums=0)(kind, params, X[:5], Y[:5]), 1e-4)
    close(both, model.apply(state.params, VALIDATION[0]), 1e-4)
    assert len(jax.tree.leaves(model.trainable_part(params))) == 6
    if kind == "nnx":
        nnx.update(net := Nnx(), state.params)
        net.eval()
        close(net(VALIDATION[0]), both, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_dropout_follows_the_step_s_key(kind):
    model, params = adapted(kind, 0.3)
    train = jax.jit(model.train)
    first, again, other = (train(params, X, jax.random.key(s), Y >= 0)[0] for s in (0, 0, 1))
    assert np.array_equal(first, again) and not np.allclose(first, other)


@pytest.mark.slow
def test_sample_values_follow_real_retraining_through_dropout_and_statistics():
    model, params = adapted("nnx", 0.3)
    fed = fv.fedavg(model, learning_rate=0.1, batch_size=4, local_epochs=1)

    def loss(weights):
        run = fv.simulate(fed, params, CLIENTS, KEY, rounds=2, sample_weights=weights)
        return fed.local.objective.value(run.params, VALIDATION)

    rises = [(loss(1 - nudge) - loss(1 + nudge)) / 0.1 for nudge in 0.05 * np.eye(12)[:4]]
    close(
        fv.exact_influence(fed, params, CLIENTS, VALIDATION, KEY, rounds=2).values[:4], rises, 2e-4
    )


def test_the_wrong_kind_of_module_or_of_params_is_named():
    with pytest.raises(fv.InputError, match="takes a Linen module"):
        fv.from_linen(Nnx())
    with pytest.raises(fv.InputError, match="not only its"):
        fv.fedavg(fv.from_linen(Linen())).init({"Dense_0": {"kernel": X}}, KEY)


class Field(nn.Module):
    train: bool = False

    @nn.compact
    def __call__(self, x):
        self.sow("losses", "size", (x**2).mean())
        return nn.BatchNorm(not self.train, momentum=0.5)(x)


class Jitted(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        return JittedField(train)(x)


JittedField = nn.jit(Field)


class Remat(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=nnx.Rngs(0))

    @nnx.remat
    def __call__(self, x):
        return self.norm(x)


class Stacked(nnx.Module):
    def __init__(self):
        self.layers = nnx.vmap(lambda _: Remat())(jnp.arange(2))

    def __call__(self, x):
        return nnx.scan(lambda x, layer: (x, layer(x)))(x, self.layers)[1][-1]


@pytest.mark.parametrize("kind", [Field, Jitted, Remat, Stacked])
@pytest.mark.slow
def test_each_step_has_its_own_mask_in_transformed_modules_and_with_a_mode_field(kind):
    linen = issubclass(kind, nn.Module)
    model, params = (fv.from_linen(kind()), kind().init(KEY, X)) if linen else fv.from_nnx(kind())
    for real in (5, 9):
        z, moved = jax.jit(lambda mask: model.train(params, X, KEY, mask))(jnp.arange(12) < real)
        mean, variance = X[:real].mean(0), X[:real].var(0)
        close(z, (X - mean) / np.sqrt(variance + 1e-5), 1e-4)
        close(model.apply(moved, X), (X - mean / 2) / np.sqrt((1 + variance) / 2 + 1e-5), 1e-4)
        assert jax.tree.structure(moved) == jax.tree.structure(params)


def test_an_nnx_module_that_takes_its_streams_in_the_call_gets_the_step_s():
    class Net(nnx.Module):
        def __init__(self):
            self.drop = nnx.Dropout(0.5)

        def __call__(self, x, rngs):
            return self.drop(x, rngs=rngs)

    model, params = fv.from_nnx(Net())
    z, _ = model.train(params, X, KEY, Y >= 0)
    close([z, model.apply(params, X)], [Net()(X, nnx.Rngs(KEY)), X])


@pytest.mark.slow
def test_lora_s_base_and_a_batch_norm_that_was_frozen_stay_so():
    rngs = nnx.Rngs(0)
    module = nnx.Sequential(
        nnx.LoRALinear(4, 3, lora_rank=2, rngs=rngs),
        nnx.BatchNorm(3, use_running_average=True, rngs=rngs),
    )
    model, params = fv.from_nnx(module)
    fed = fv.fedavg(model, local_epochs=2)
    sent = jax.tree.leaves_with_path(fed.train(fed.init(params, KEY), CLIENTS).sent)
    assert len(sent) == 2
    assert all("lora_" in jax.tree_util.keystr(path) and leaf.any() for path, leaf in sent)
