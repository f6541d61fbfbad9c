import csv

import fedjax_value as fv
from fedjax_value.reports import tables


def test_names_stay_text_and_unknown_noise_stays_empty(tmp_path):
    ledger = fv.Ledger.start(["=1+1", "a,b", -3])
    tables.write(tables.values(ledger, [1, 2, 3]), tmp_path / "values.csv")
    rows = list(csv.DictReader((tmp_path / "values.csv").read_text().splitlines()))
    assert [row["client"] for row in rows] == ["'=1+1", "a,b", "-3"]
    assert {row["noisy"] for row in rows} == {""}
