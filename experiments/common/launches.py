"""Count the compiled programs that some work launches, from a trace by JAX's profiler."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax


def launches(job: Callable[[], Any]) -> list[str]:
    """The programs' names, in a second run of `job`, since the first one compiles."""
    jax.block_until_ready(job())
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.host_tracer_level = 0, 1
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(job())
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    names, busy_until = [], 0
    events = (event for plane in profile.planes for line in plane.lines for event in line.events)
    calls = (event for event in events if event.name.startswith("PjitFunction("))
    for call in sorted(calls, key=lambda event: event.start_ns):
        if call.start_ns >= busy_until:  # Each call is noted twice, one note within the other.
            names.append(call.name.removeprefix("PjitFunction(")[:-1])
            busy_until = call.end_ns
    return names
