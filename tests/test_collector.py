import gc

import pytest

from fedjax_value import _collector_paused


@pytest.mark.parametrize("on", [True, False])
def test_the_collector_is_left_as_it_was_found_even_after_an_error(on):
    (gc.enable if on else gc.disable)()
    try:
        with pytest.raises(ImportError), _collector_paused():
            assert not gc.isenabled()
            raise ImportError
        assert gc.isenabled() == on
    finally:
        gc.enable()
