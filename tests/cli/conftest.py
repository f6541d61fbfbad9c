from pathlib import Path

import pytest
from matplotlib.figure import Figure
from PIL import Image

from tests.toys import samples


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def rendered():
    """A test that asks for this gets real plots."""


@pytest.fixture(autouse=True)
def blank_plots(request, monkeypatch):
    """Plots are built, but saved as one pixel: rendering is most of a small command's time."""
    if "rendered" not in request.fixturenames:
        pixel = Image.new("L", (1, 1))
        monkeypatch.setattr(Figure, "savefig", lambda _, path, **__: pixel.save(path, "PNG"))


@pytest.fixture
def table(elsewhere):
    """`own.csv`, whose clients' names are returned. The tests that use it share their programs."""
    names, (x, y) = ["007", "<b>", "=1+1"], samples(200)
    rows = [",".join(map(str, [names[i % 3], y[i], *x[i]])) for i in range(200)]
    Path("own.csv").write_text("\n".join(["client,label,a,b,c,d", *rows]))
    return names
