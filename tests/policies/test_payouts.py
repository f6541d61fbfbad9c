import numpy as np
import pytest

import fedjax_value as fv
from tests.toys import close


def test_positive_values_share_the_budget():
    close(fv.payouts([3, -5, 1, np.nan], 100), [75, 0, 25, 0])
    close(fv.payouts([-1, 0], 100), [0, 0])
    with pytest.raises(fv.InputError, match="budget"):
        fv.payouts([1], -1)
