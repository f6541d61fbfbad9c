import jax
import pytest

from fedjax_value.core import execution
from fedjax_value.core.checks import InputError


@pytest.fixture(autouse=True)
def unchecked():
    probe = execution._miscompiles
    probe.cache_clear()
    yield
    probe.cache_clear()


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
