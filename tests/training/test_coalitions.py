import dataclasses

import numpy as np
import pytest

import fedjax_value as fv
from fedjax_value.core import trees
from fedjax_value.training.coalitions import train_coalitions
from tests.toys import KEY, close, federation, linear, model

pytestmark = pytest.mark.slow


CLIENTS = federation([7, 3, 12, 5, 0, 6, 4, 9, 2, 8], "abcdefghij")
MASKS = np.array(
    [
        [name in group for name in "abcdefghij"]
        for group in ["a", "e", "j", "cdefg", "aefghi", "abcdefghij"]
    ]
)
NOISE = fv.noisy_updates(np.arange(10) == 4, sigma=0.1, size=6)
PLAIN = fv.fedavg(linear, learning_rate=0.2, local_epochs=1)


@pytest.mark.parametrize(
    ("mode", "participation", "corrupt"),
    [
        ("cpu", 1.0, NOISE),
        ("vmap", 0.6, NOISE),
        (
            "cpu",
            0.6,
            lambda round, key: NOISE(dataclasses.replace(round, index=int(round.index)), key),
        ),
    ],
    ids=["cpu", "vmap", "host code"],
)
def test_each_run_is_the_one_that_simulate_makes(mode, participation, corrupt):
    execution = fv.Execution(mode, workers=2)
    fed = fv.fedavg(
        linear, learning_rate=0.2, local_epochs=1, participation=participation, execution=execution
    )
    seen = 0
    for wave, runs in train_coalitions(
        fed, fed.init(model(), KEY), CLIENTS, MASKS, rounds=3, corrupt=corrupt
    ):
        for place, members in enumerate(wave):
            only = fv.Policy(select=lambda _, number, key, m=members: fed.draw(key, CLIENTS, m))
            run = fv.simulate(PLAIN, model(), CLIENTS, KEY, rounds=3, corrupt=NOISE, policy=only)
            close(trees.take(runs.state.params, place), run.params)
            seen += 1
    assert seen == len(MASKS)
