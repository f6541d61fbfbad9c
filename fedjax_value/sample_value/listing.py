"""Samples as the rows of a table."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fedjax_value.core.ids import Id

if TYPE_CHECKING:
    import pandas as pd


def listed(ids: Sequence[Id], sizes: Any, values: Any, **more: Any) -> "pd.DataFrame":
    """Each sample's `client`, its `row` there, its `value`, its `rank`, and any `more` columns.

    The highest value has the rank 1. A value of NaN has none.
    """
    import pandas as pd  # Slow to import.

    sizes, values = np.asarray(sizes), pd.Series(np.asarray(values, float))
    columns = {
        "client": pd.Series(ids).repeat(sizes).to_numpy(),
        "row": np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes),
        "value": values,
        "rank": values.rank(method="first", ascending=False).astype("Int64"),
    }
    more = {name: column for name, column in more.items() if column is not None}
    return pd.DataFrame(columns | more).rename_axis("sample")
