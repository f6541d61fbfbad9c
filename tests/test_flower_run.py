"""A real Flower deployment on loopback: one SuperLink, two SuperNodes and `flwr run`."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests import flower_app
from tests.flower_app import SIZES, local_model, samples

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("room")]

PROJECT = """
[project]
name = "valued"
version = "1.0.0"
[tool.flwr.app]
publisher = "tests"
components = { serverapp = "flower_app:server", clientapp = "flower_app:client" }
config = { out = %s }
"""


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [str(one.getsockname()[1]) for one in held]


def wait_for(port):
    for _ in range(600):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", int(port))):
            return
        time.sleep(0.2)
    pytest.fail("the SuperLink did not start")


def by_hand(*cohorts):
    (x, y), w, totals = samples(90, 0), np.zeros((3, 3), "f4"), dict.fromkeys(SIZES, 0.0)

    def mean(roles):
        models = [local_model(role, w) for role in roles]
        return np.average(models, 0, [SIZES[role] for role in roles]) if roles else w

    def worth(roles):
        logits = x @ mean(roles)
        return np.mean(logits[np.arange(len(y)), y] - np.log(np.exp(logits).sum(1)))

    for cohort in cohorts:
        orders = list(itertools.permutations(cohort))
        for order, place in itertools.product(orders, range(len(cohort))):
            totals[order[place]] += (worth(order[: place + 1]) - worth(order[:place])) / len(orders)
        w = mean(cohort)
    return totals


def test_a_noisy_node_ranks_last_and_keeps_its_total_when_it_fails(tmp_path):
    (app := tmp_path / "app").mkdir()
    shutil.copy(flower_app.__file__, app)
    (app / "pyproject.toml").write_text(PROJECT % json.dumps(str(tmp_path)))
    link, *ports = free_ports(3)
    connection = f'[superlink.here]\naddress = "127.0.0.1:{link}"\ninsecure = true\n'
    (tmp_path / "config.toml").write_text('[superlink]\ndefault = "here"\n' + connection)
    env = os.environ | {
        "FLWR_HOME": str(tmp_path),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "NO_PROXY": "127.0.0.1",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    with contextlib.ExitStack() as stack:

        def start(program, port, *flags):
            command = [program, "--insecure", "--host", "127.0.0.1", "--port", port, *flags]
            process = subprocess.Popen(command, env=env, cwd=tmp_path, start_new_session=True)
            stack.enter_context(process)
            stack.callback(os.killpg, process.pid, signal.SIGTERM)

        start("flower-superlink", link)
        wait_for(link)
        for role, port in zip(SIZES, ports, strict=True):
            flags = "--superlink", f"127.0.0.1:{link}", "--node-config", f'role="{role}"'
            start("flower-supernode", port, *flags)
        subprocess.run(["flwr", "run", app, "here", "--stream"], env=env, check=True, timeout=400)

    totals = json.loads((tmp_path / "totals.json").read_text())
    found = {role: totals[(tmp_path / role).read_text()] for role in SIZES}
    assert found == pytest.approx(by_hand([*SIZES], ["honest"]), abs=1e-4)
    assert min(found, key=found.get) == "noisy"
    # A whole run of one round has that round's values.
    worth = json.loads((tmp_path / "worth.json").read_text())
    assert worth == pytest.approx(by_hand([*SIZES]), abs=1e-4)
