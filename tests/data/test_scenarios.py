import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_value as fv
from fedjax_value import scenarios
from tests.toys import KEY, VALIDATION, close, federation, linear, model

CLIENTS = federation([40, 25, 30, 50, 20, 35, 45, 55])
X, Y, OWNERS = map(np.asarray, (CLIENTS.x, CLIENTS.y, CLIENTS.owners))
FED = fv.fedavg(linear, learning_rate=0.1, local_epochs=1)
FIRST = FED.init(model(), KEY)
MARKED = np.isin(np.arange(8), [1, 6])


def build(*steps):
    return scenarios.build(KEY, CLIENTS, *steps)


def sent(step, cohort=(6, 0, 3, -1, 1)):
    """The honest updates of a second round, and what was sent instead."""
    round, scenario = FED.train(FED.step(FIRST, CLIENTS)[0], CLIENTS, cohort), build(step)
    assert (scenario.touched_clients == MARKED).all() and not scenario.touched_samples.any()
    before, after = (np.asarray(r.updates["w"]) for r in (round, scenario.corrupt(round, KEY)))
    close(after[1:-1], before[1:-1], 0)
    return before, after


def test_long_tail_keeps_a_falling_share_with_its_own_clients():
    scenario = build(scenarios.long_tail(ratio=0.25))
    rows, (touch,) = scenario.rows, scenario.touches
    assert np.bincount(Y[rows]).tolist() == np.round(np.bincount(Y) * [1, 0.5, 0.25]).tolist()
    close([scenario.clients.x, scenario.clients.owners], [X[rows], OWNERS[rows]], 0)
    assert np.flatnonzero(~touch.samples).tolist() == rows.tolist()


def test_open_set_hides_the_even_classes():
    scenario = build(scenarios.open_set())
    assert set(scenario.clients.y.tolist()) == set(scenario.held_out(*VALIDATION)[1]) == {1}
    assert (scenario.touched_samples == (Y != 1)).all()
    wider = scenarios.build(KEY, CLIENTS, scenarios.open_set(), num_classes=4)
    close(wider.clients.y, np.array([1, 1, 3])[Y], 0)


def test_closed_set_shifts_a_quarter_of_the_clients_whatever_their_order():
    scenario = build(scenarios.closed_set())
    assert scenario.touched_clients.sum() == 2
    close(scenario.clients.y, (Y + scenario.touched_clients[OWNERS]) % 3, 0)
    backwards = scenarios.build(KEY, CLIENTS.subset(range(7, -1, -1)), scenarios.closed_set())
    assert (backwards.touched_clients[::-1] == scenario.touched_clients).all()


def test_corruptions_compose_and_each_records_exactly_what_it_changed():
    steps = scenarios.label_flips(0.2), scenarios.long_tail(ratio=0.5), scenarios.data_noise()
    scenario = build(*steps)
    flips, _, noise = scenario.touches
    rows, x = scenario.rows, np.asarray(scenario.clients.x)
    assert flips.samples.sum() == 60 and noise.clients.sum() == 4
    assert (flips.samples[rows] == (scenario.clients.y != Y[rows])).all()
    assert (noise.samples[rows] == (x != X[rows]).any(1)).all()
    assert (scenario.touched_samples == (flips.samples | noise.samples)[rows]).all()
    assert X.min() <= x.min() and x.max() <= X.max()
    assert 0.85 < (x - X[rows])[noise.samples[rows]].std() < 1.1


@pytest.mark.slow
def test_gradient_poisoning_scales_each_element_by_its_own_factor():
    before, after = sent(scenarios.gradient_poisoning(MARKED))
    factors = after[::4] / before[::4]
    assert 0.5 <= factors.min() < 0.7 and 1.3 < factors.max() <= 1.5
    assert len(np.unique(factors)) == factors.size


@pytest.mark.slow
def test_free_riders():
    assert not sent(scenarios.free_riders("zero", MARKED))[1][::4].any()
    before, after = sent(scenarios.free_riders("copied", MARKED))
    assert all((copy == before[1:3]).all((1, 2)).any() for copy in after[::4])
    assert not sent(scenarios.free_riders("copied", MARKED), (6, -1, -1, -1, 1))[1].any()
    stale = scenarios.free_riders("stale", MARKED, train=functools.partial(FED.train, FIRST))
    close(sent(stale)[1][::4], FED.train(FIRST, CLIENTS, [6, 1]).updates["w"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: scenarios.closed_set(1.5), "share of clients"),
        (lambda: scenarios.closed_set([0, 1]), "boolean for each of the 8"),
        (lambda: scenarios.free_riders("stale"), "train="),
        (lambda: scenarios.free_riders("lazy"), "zero, copied, stale"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(fv.InputError, match=message):
        scenarios.build(jax.random.key(1), CLIENTS, make())


def test_noisy_clients_send_noise_keyed_on_their_ids_and_claim_a_size():
    fed, clients = fv.fedavg(linear), federation([4, 0, 0])
    state = fed.init(model() | {"wide": jnp.zeros(20_000), "count": 3}, KEY)
    corrupt = fv.noisy_updates([False, True, True], sigma=0.3, size=9)
    honest = fed.train(state, clients)
    sent = corrupt(honest, KEY)
    assert sent.sizes.tolist() == [4, 9, 9] and not sent.updates["count"].any()
    close(sent.updates["w"][0], honest.updates["w"][0], 0)
    close(np.cov(sent.updates["wide"][1:]), 0.09 * np.eye(2), 0.003)
    padded = corrupt(fed.train(state, clients, [2, -1, 0]), KEY)
    close(padded.updates["wide"][0], sent.updates["wide"][2], 0)
    assert padded.sizes.tolist() == [9, 0, 4]


def test_a_negative_sigma():
    with pytest.raises(fv.InputError, match="sigma"):
        fv.noisy_updates([True], sigma=-1)


def test_flipped_labels_are_always_other_labels():
    labels = np.arange(3000) % 3
    changed, flipped = fv.flip_labels(KEY, labels, 0.1)
    assert flipped.sum() == 300 and ((changed != labels) == flipped).all()
    assert len(set(zip(labels[flipped], changed[flipped], strict=True))) == 6
