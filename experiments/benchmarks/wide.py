"""The surrogate on wide outputs: many classes, and a transformer's tokens."""

import dataclasses
import functools
import pydoc_data.topics
from typing import Any

import jax
import numpy as np
import optax
from common import timing
from flax import linen as nn

import fedjax_value as fv
from fedjax_value.cli import launch
from fedjax_value.reports import scores

USERS, WIDTH = 10, 32


@dataclasses.dataclass(frozen=True)
class Wide:
    """Both tables have 10 clients."""

    tables: tuple[str, ...] = ("classes", "transformer")
    """classes: time and memory on 1,000 classes. transformer: the error on accuracy, under Adam."""
    seeds: tuple[int, ...] = (0, 1, 2)


class Transformer(nn.Module):
    """Predicts the next ASCII character."""

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        x = nn.Embed(128, 32)(ids) + self.param("places", nn.initializers.normal(), (WIDTH, 32))
        x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(ids))
        x += nn.Dense(32)(nn.gelu(nn.Dense(64)(nn.LayerNorm()(x))))
        return nn.Dense(128)(nn.LayerNorm()(x))


def many_classes() -> list[dict[str, Any]]:
    """An MLP's first round on 10,000 validation rows of 1,000 classes."""
    rng, net, key = np.random.default_rng(0), fv.models.MLP(1000, (128,)), jax.random.key(0)
    y = rng.integers(1000, size=30_000)
    x = (rng.normal(size=(1000, 64))[y] + rng.normal(size=(len(y), 64))).astype("f4")
    parts = fv.dirichlet_partition(key, y[10_000:], USERS, 0.5)
    clients = fv.Clients.from_arrays([(x[10_000:][part], y[10_000:][part]) for part in parts])
    fed = fv.fedavg(net.apply, learning_rate=0.1, batch_size=32)
    round = fed.train(fed.init(net.init(key, x[:1]), key), clients)
    methods = {"Duo": fv.duo_shapley, "surrogate": functools.partial(fv.surrogate_shapley, key=key)}
    game = functools.partial(fv.round_game, fed, round, (x[:10_000], y[:10_000]))
    jobs = {name: lambda method=method: method(game()) for name, method in methods.items()}
    first = {name: timing.seconds(job) for name, job in jobs.items()}
    seconds, peak = timing.medians(jobs, 3), timing.peak_gb()
    truth = fv.exact_shapley(game()).values
    return [
        {"method": name, "first call": first[name], "seconds": seconds[name], "peak GB": peak}
        | {"error": scores.relative_error(job().values, truth)}
        for name, job in jobs.items()
    ]


def classes(options: Wide) -> list[dict[str, Any]]:
    """The peak memory is that of both methods."""
    return timing.in_fresh_process(many_classes)


def transformer(options: Wide) -> list[dict[str, Any]]:
    """The relative error on accuracy, in rounds 1 and 10."""
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split()).encode("ascii", "ignore")
    rows = np.frombuffer(text[: len(text) - len(text) % (WIDTH + 1)], "u1").reshape(-1, WIDTH + 1)
    x, y, net = rows[:, :-1].astype("i4"), rows[:, 1:].astype("i4"), Transformer()
    fed = fv.fedavg(net.apply, optimizer=optax.adam(3e-3), batch_size=16, local_epochs=1)
    errors: dict[int, list[float]] = {0: [], 2 * USERS - 2: []}
    for seed in options.seeds:
        rng, key = np.random.default_rng(seed), jax.random.key(seed)
        held, rest = np.split(rng.permutation(len(x))[:2625], [125])
        # Each client has its own stretch of the text.
        edges = 50 * np.sort(rng.choice(np.arange(1, 50), USERS - 1, replace=False))
        parts = np.split(np.sort(rest), edges)
        clients = fv.Clients.from_arrays([(x[part], y[part]) for part in parts])
        state = fed.init(jax.jit(net.init)(key, x[:1]), key)
        for number in range(1, 11):
            state, round = fed.step(state, clients)
            if number in (1, 10):
                truth = fv.exact_shapley(game := fv.round_game(fed, round, (x[held], y[held])))
                for refine, found in errors.items():
                    values = fv.surrogate_shapley(game, key, refine=refine).values
                    found.append(scores.relative_error(values, truth.values))
    return [
        {"evaluations": 2 * USERS + 2 + refine, "median": float(np.median(e)), "worst": max(e)}
        for refine, e in errors.items()
    ]


def main(options: Wide) -> None:
    # `classes` comes first, since a child's peak memory starts from its parent's.
    timing.run_tables(options, {"classes": classes, "transformer": transformer})


if __name__ == "__main__":
    launch(Wide, main)
