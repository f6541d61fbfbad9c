import os
import subprocess
import sys

import jax
import pytest

from fedjax_value.core import execution
from fedjax_value.core.checks import InputError

OPTIMISED = """
import jax, numpy as np
from fedjax_value.core.execution import _miscompiles

def deal(order, workers):
    turns = order.reshape(-1, workers)
    return turns.at[1::2].set(turns[1::2, ::-1])

right = True
for count, workers in (4, 2), (8, 4), (48, 8):
    order = np.random.default_rng(0).permutation(count).astype("i4")
    expected = order.reshape(-1, workers).copy()
    expected[1::2] = expected[1::2, ::-1]
    right &= np.array_equal(jax.jit(deal, static_argnums=1)(order, workers), expected)
print(right, _miscompiles())
"""


@pytest.fixture(autouse=True)
def unchecked():
    probe = execution._miscompiles
    probe.cache_clear()
    yield
    probe.cache_clear()


@pytest.mark.slow
def test_with_xla_s_optimisations_a_strided_update_equals_numpy_s():
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    env.pop("XLA_FLAGS", None)
    output = subprocess.check_output([sys.executable, "-c", OPTIMISED], env=env, text=True)
    right, refused = output.split()
    assert right != refused, "check_compiler disagrees with NumPy"
    assert right == "True", f"JAX {jax.__version__} miscompiles: exclude it in pyproject.toml"


def test_a_wrong_result_is_refused_every_time_even_under_jit(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(execution, "_reverse_odd_rows", lambda x: x.reshape(-1, 4))
    for check in (jax.jit(lambda: execution.check_compiler()), execution.check_compiler):
        with pytest.raises(InputError, match=f"JAX {jax.__version__} miscompiles"):
            check()


def test_an_accelerator_is_not_checked(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(execution, "_miscompiles", pytest.fail)
    execution.check_compiler()
