import numpy as np
import pytest

from fedjax_value.core.checks import InputError
from fedjax_value.data.sources import load_dataset


@pytest.fixture
def arrays():
    """Ten training and four test images, 6 high and 5 wide, of two classes."""
    rng = np.random.default_rng(0)
    return {
        "x_train": rng.integers(0, 256, (10, 6, 5), dtype=np.uint8),
        "y_train": np.arange(10, dtype=np.uint8) % 2,
        "x_test": rng.integers(0, 256, (4, 6, 5), dtype=np.uint8),
        "y_test": np.array([1, 1, 0, 1], dtype=np.uint8),
    }


@pytest.fixture
def refusal(capfd):
    """The message that a source is refused with. It must be one line, and all that is said."""

    def message(source):
        capfd.readouterr()
        with pytest.raises(InputError) as caught:
            load_dataset(source)
        assert "\n" not in str(caught.value)
        assert capfd.readouterr() == ("", "")
        return str(caught.value)

    return message
