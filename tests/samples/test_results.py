"""The three results for samples have one shape."""

import numpy as np
import pandas as pd
import pytest

import fedjax_value as fv
from fedjax_value import cli
from tests.samples import test_saved_run as saved
from tests.samples.problems import CLIENTS, FED, PARAMS, run
from tests.toys import KEY, VALIDATION, close

NAMES = ["<i>", "NA", "007"]
RESULTS = {
    "ripple": lambda: run("sweep"),
    "influence": lambda: fv.exact_influence(FED, PARAMS, CLIENTS, VALIDATION, KEY, rounds=5),
    "labels": lambda: fv.label_scores(FED, PARAMS, CLIENTS, KEY, 5),
    "saved run": saved.value,
}


@pytest.mark.parametrize(
    "kind", ["ripple", pytest.param("influence", marks=pytest.mark.slow), "labels", "saved run"]
)
@pytest.mark.slow
def test_values_a_table_and_a_report_that_is_rebuilt_from_its_folder(kind, tmp_path):
    found = RESULTS[kind]()
    table, sizes = found.table(), np.asarray(found.sizes)
    assert [*table.columns[:5]] == ["client", "row", "value", "rank", "label"]
    assert table.loc[sizes[0] + 1, ["client", "row"]].tolist() == [found.ids[1], 1]
    assert table["rank"].idxmin() == np.argmax(found.values)

    path = found.report(tmp_path, name="<toy>", class_names=NAMES)
    close(pd.read_csv(tmp_path / "samples.csv")["value"].to_numpy(), found.values)
    assert pd.read_csv(tmp_path / "values.csv")["samples"].tolist() == sizes.tolist()
    page, worst = path.read_text(encoding="utf-8"), table.loc[table["value"].idxmin()]
    name = NAMES[int(worst["label"])].replace("<i>", "&lt;i&gt;")
    assert f'<td>{int(worst["row"])}</td><td class="name">{name}</td>' in page
    assert "&lt;toy&gt;" in page and "<i>" not in page
    path.unlink()
    cli.main(["report", str(tmp_path)])
    assert path.read_text(encoding="utf-8") == page
    with pytest.raises(fv.InputError, match="already holds"):
        found.report(tmp_path)
    assert found.report(tmp_path, overwrite=True) == path
