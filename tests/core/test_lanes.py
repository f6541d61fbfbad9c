import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial

import fedjax_value as fv
from fedjax_value.core import lanes
from fedjax_value.core.batching import batched_map
from tests.toys import KEY, close, federation, model, network

LENGTHS = np.array([3, 0, 9, 1, 1, 0, 2, 5, 5])


def counting(steps, lanes_each):
    """1 + item·(0 + 1 + …), and a note in `steps` of each step that any lane takes."""

    def step(item, number, total):
        jax.debug.callback(lambda _: steps.append(1), number)
        return total + item * number

    parts = jnp.asarray, lambda: jnp.ones((), int), step, jnp.asarray
    return lanes.Loop(*map(Partial, parts), lanes_each)


@pytest.mark.parametrize("width", [1, 3, 9])
def test_packed_loops_give_their_own_results_in_the_planned_steps(width):
    steps = []
    found = batched_map(counting(steps, width / 9), LENGTHS, fv.Execution("vmap"), cost=LENGTHS)
    assert found.tolist() == [(n > 0) * (1 + n * sum(range(n))) for n in LENGTHS]
    jax.effects_barrier()
    assert len(steps) == width * lanes.span(LENGTHS, width) == {1: 26, 3: 27, 9: 81}[width]


@pytest.mark.slow
def test_stacks_that_end_at_different_times_can_be_vmapped():
    def mapped(lengths):
        return batched_map(counting([], 1 / 3), lengths, fv.Execution("vmap"))

    stacks = np.stack([LENGTHS, 0 * LENGTHS, LENGTHS // 9])
    assert jax.vmap(mapped)(stacks).tolist() == [mapped(stack).tolist() for stack in stacks]


def test_skewed_cohorts_waste_few_steps_and_even_ones_get_a_lane_each():
    labels = np.arange(60_000) % 10
    for seed in range(5):
        parts = fv.dirichlet_partition(jax.random.key(seed), labels, 50, 0.1)
        lengths = np.array([-(-len(part) // 64) for part in parts] + [0] * 25)
        width = lanes.lanes_for(lengths, 75)
        assert width * lanes.span(lengths, width) <= 1.3 * lengths.sum()
        assert lanes.span(lengths, width) <= 1.05 * lengths.max()
    assert lanes.lanes_for(np.full(100, 7), 10) == 10
    assert lanes.lanes_for(np.array([7] * 999 + [7000]), 10) == 10  # A giant is seldom drawn.


@pytest.mark.slow
def test_a_lane_starts_each_client_afresh():
    clients, cohort = federation([40, 3, 0, 11, 7, 9]), [3, 0, -1, 2, 5, 1, 4]

    def updates(mode):
        options = {"optimizer": optax.adam, "proximal": 0.1, "execution": fv.Execution(mode)}
        fed = fv.fedavg(network, batch_size=4, local_epochs=2, **options)
        assert mode == "cpu" or fed.local.lanes_each(clients, 7) < 0.5
        return fed.train(fed.init(model(hidden=True), KEY), clients, cohort).updates

    close(updates("vmap"), updates("cpu"))
