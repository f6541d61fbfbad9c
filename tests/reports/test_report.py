import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedjax_value import cli
from fedjax_value.reports import tables

pytestmark = pytest.mark.slow


STORED = Path(__file__).parent / "format_1"
NAMES = ["<script>document.body.remove()</script>", "=1+1", "'=2", "NA", "_東京 $x$"]


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(STORED, tmp_path / "run"))


def page(folder):
    cli.main(["report", str(folder)])
    return (folder / "report.html").read_text(encoding="utf-8")


def fill(folder, names):
    """Two rounds in which client i earns i ± 1, and so 2i ± 1.96·√2 in all."""
    count = len(names)
    history = [(t, name, i, 1.0) for t in (0, 1) for i, name in enumerate(names)]
    values = {"client": names, "samples": 5, "noisy": None, "value": 0.0, "rank": 1}
    for name, table in {
        "history": pd.DataFrame(history, columns=["round", "client", "value", "stderr"]),
        "values": pd.DataFrame(values | {"total": 2.0 * np.arange(count)}),
        "payouts": pd.DataFrame({"client": names, "amount": np.arange(count) / 100}),
    }.items():
        tables.write(table, folder / f"{name}.csv")
    record = json.loads((folder / "run.json").read_text())
    record["config"] |= {"budget": 0.1, "method": ["permutation"]}
    (folder / "run.json").write_text(json.dumps(record))


def test_a_folder_of_format_1_opens_and_zero_errors_are_not_drawn(folder):
    text, values = page(folder), pd.read_csv(STORED / "values.csv")
    order = values.sort_values("total", ascending=False)["client"].astype(str).tolist()
    assert re.findall('<td class="name">(.*?)</td>', text) == order
    assert '<line class="interval"' not in text and "not on the Shapley scale" in text
    assert all(source.startswith("data:") for source in re.findall('(?:src|href)="(.*?)"', text))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on the PATH")
@pytest.mark.parametrize("count", [5, 1000])
def test_a_browser_shows_every_name_as_text(folder, count, tmp_path):
    names = [*NAMES, *(f"site {number}" for number in range(5, count))]
    fill(folder, names)
    page(folder)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    where = f"--user-data-dir={tmp_path / 'profile'}", (folder / "report.html").as_uri()
    done = subprocess.run(["chromium", *flags.split(), *where], capture_output=True, timeout=120)
    dom = done.stdout.decode()
    shown = [name.replace("<", "&lt;").replace(">", "&gt;") for name in names[::-1]]
    assert re.findall('<td class="name">(.*?)</td>', dom) == shown and "<script" not in dom
    assert dom.count('<line class="interval"') == dom.count(" ± 2.8<") == count
    assert re.findall('<td class="amount">(.*?)</td>', dom)[-3:] == ["0.02", "0.01", "0.00"]


def test_a_folder_that_is_no_run_or_is_from_a_later_release_is_refused(folder, capsys):
    (folder / "run.json").write_text('{"format_version": 99}')
    for path, message in {folder: "format version 99", folder.parent: "has no run.json"}.items():
        with pytest.raises(SystemExit):
            cli.main(["report", str(path)])
        assert message in capsys.readouterr().err


def test_a_damaged_record_is_named_before_any_work(folder, capsys):
    for text, command in {'{"format_version": 1}': "report", "{": "duo --overwrite --out"}.items():
        (folder / "run.json").write_text(text)
        with pytest.raises(SystemExit):
            cli.main([*command.split(), str(folder)])
        shown = capsys.readouterr()
        assert "run.json" in shown.err and not shown.out


def test_what_went_wrong_stands_above_the_ranking(folder):
    assert 'id="checks"' not in page(folder)
    rounds = pd.read_csv(folder / "rounds.csv")
    worse = {"trusted": [True, False], "metric_before": [0.5, 0.6], "metric_after": [0.6, 0.4]}
    tables.write(rounds.assign(**worse), folder / "rounds.csv")
    top = page(folder).partition("<table")[0]
    assert "self-check in 1 of 2 rounds" in top and "accuracy: 0.5 to 0.4" in top
