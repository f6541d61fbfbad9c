import gc

import pytest

from fedjax_value.core import collector


@pytest.mark.parametrize("on", [True, False])
def test_the_collector_is_left_as_it_was_found_even_after_an_error(on):
    (gc.enable if on else gc.disable)()
    try:
        with pytest.raises(ImportError), collector.paused():
            assert not gc.isenabled()
            raise ImportError
        assert gc.isenabled() == on
    finally:
        gc.enable()
