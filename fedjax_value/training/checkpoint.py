"""Checkpoints, through Orbax. A step is written beside the last one and then renamed into place."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

from fedjax_value.core.checks import InputError, check_range
from fedjax_value.core.trees import PyTree, num_bytes
from fedjax_value.training import stopping
from fedjax_value.training.storage import as_json, check_version, difference

FORMAT_VERSION = 1
_METADATA_BYTES = 2**20  # More than Orbax adds to the arrays.
_UNCHECKED = {"format_version", "config", "shapes"}


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Where and how often a run is saved. A plain path stands for one with the defaults.

    A run resumes from what the folder holds, or starts if it holds nothing. It is refused if the
    key, the first model, the data, the training settings, the loss, an optimiser, the policy, the
    valuation or `config` differ from the saved ones, or if its checksum shows damage.

    Attributes:
        path: The folder.
        every: Seconds from one save to the next. 0 saves every round.
        config: Settings that the loop cannot see, such as arrays that `value` uses, as JSON.
        at_end: Whether the last round is always saved, so that a second call only reads it.
        same_start: Whether the first model must be the saved run's, bit for bit. One that is drawn
            from a seed may round otherwise on another machine, or under another release of JAX.
    """

    path: str | os.PathLike
    _: dataclasses.KW_ONLY
    every: float = 20.0
    config: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    at_end: bool = True
    same_start: bool = True

    def __post_init__(self) -> None:
        check_range("every", self.every, 0)
        if "://" in str(self.path):
            raise InputError(f"a checkpoint needs a local or mounted folder, not {self.path}")

    @property
    def step(self) -> int:
        """How many rounds are saved. A step that is still being written has a longer name."""
        names = (step.name for step in Path(self.path).glob("[0-9]*"))
        return max((int(name) for name in names if name.isdigit()), default=0)

    def within(self, name: str) -> "Checkpoint":
        """The same in a subfolder, for one stage of a run."""
        return dataclasses.replace(self, path=Path(self.path) / name)

    def including(self, **config: Any) -> "Checkpoint":
        """The same, with more settings to compare."""
        config = {k: v for k, v in config.items() if self.same_start or k != "first model"}
        return dataclasses.replace(self, config={**self.config, **config})


def as_checkpoint(where: Any) -> Checkpoint:
    """Accept a path wherever a `Checkpoint` is taken."""
    return where if isinstance(where, Checkpoint) else Checkpoint(where)


def fingerprint(tree: PyTree) -> str:
    """A short hash of a pytree's numbers and shapes."""
    sha = hashlib.sha256()
    for leaf in map(_to_host, jax.tree.leaves(tree)):
        sha.update(f"{leaf.dtype}{leaf.shape}".encode())
        sha.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
    return sha.hexdigest()[:12]


class Store:
    """One run's use of a `Checkpoint`. A step holds a pytree of fixed shapes, and a growing log."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.path = checkpoint, Path(checkpoint.path).absolute()
        self.saved_at = time.monotonic()
        stopping.expect_saves()

    def load(self, like: PyTree, state: PyTree = None) -> tuple[PyTree, Any, PyTree]:
        """The saved tree, log and valuation's state.

        With nothing saved, they are `like`, None and `state`. Without either, only the log is read.
        """
        if (self.path / "0").exists():  # Our steps start at 1, and Orbax would delete it as old.
            raise InputError(f"{self.path} holds a 0 that is no checkpoint: choose another folder")
        if not (step := self.checkpoint.step):
            return like, None, state
        with self._orbax("read", InputError) as (ocp, manager):
            wanted = ocp.args.Composite(record=ocp.args.JsonRestore())
            record = manager.restore(step, args=wanted).record
            check_version(self.path, record, FORMAT_VERSION)
            wanted = ocp.args.Composite(arrays=ocp.args.StandardRestore())
            arrays = manager.restore(step, args=wanted).arrays
            # The first release wrote no checksum.
            if record.keys() != _UNCHECKED and record.pop("checksum") != _checksum(record, arrays):
                raise ValueError("its checksum shows damage; delete it to start again")
            if found := difference(record["config"], self.checkpoint.config):
                raise InputError(f"{self.path} was saved by a run with {found}")
        log = serialization.msgpack_restore(arrays["log"].tobytes())
        if like is None and state is None:
            return None, log, None
        leaves, structure = jax.tree.flatten((like, state))
        # A leaf that is empty now, as a frozen one is, may have been saved whole.
        pairs = zip(record["shapes"], _shapes(leaves), strict=False)
        if len(record["shapes"]) != len(leaves) or any(now not in (old, [0]) for old, now in pairs):
            raise InputError(f"{self.path} was saved by a run with another model, policy or method")
        leaves = [_like(old, arrays.get(str(place))) for place, old in enumerate(leaves)]
        tree, state = structure.unflatten(leaves)
        return tree, log, state

    def due(self, last: bool) -> bool:
        """Whether to save now. Of several processes, only the first ever does."""
        waited = time.monotonic() - self.saved_at >= self.checkpoint.every or stopping.asked()
        return (waited or (last and self.checkpoint.at_end)) and jax.process_index() == 0

    def save(self, step: int, tree: PyTree, log: Any, state: PyTree = None) -> None:
        """Write a step, then drop the one before. `log` is made of what `to_log` gives."""
        leaves = jax.tree.leaves((tree, state))
        # Orbax refuses empty arrays, and spends milliseconds on each: so the log is a single one.
        arrays = {str(place): _to_host(leaf) for place, leaf in enumerate(leaves) if np.size(leaf)}
        arrays["log"] = np.frombuffer(serialization.msgpack_serialize(log), np.uint8)
        config = as_json(self.checkpoint.config)
        record = {"format_version": FORMAT_VERSION, "config": config, "shapes": _shapes(leaves)}
        record["checksum"] = _checksum(record, arrays)
        with self._orbax("write", OSError) as (ocp, manager):
            _check_room(self.path, num_bytes(arrays) + _METADATA_BYTES)
            items = {"record": ocp.args.JsonSave(record), "arrays": ocp.args.StandardSave(arrays)}
            manager.save(step, args=ocp.args.Composite(**items), force=True)
        self.saved_at = time.monotonic()
        stopping.stop_if_asked()

    @contextlib.contextmanager
    def _orbax(self, verb: str, failure: type[Exception]) -> Iterator[tuple[Any, Any]]:
        import orbax.checkpoint as ocp  # Slow to import.

        me = jax.process_index()  # Every process has the whole state, so none waits for another.
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1,
            create=False,
            cleanup_tmp_directories=verb == "write",
            enable_async_checkpointing=False,
            multiprocessing_options=ocp.options.MultiprocessingOptions(me, {me}, f"process{me}"),
        )
        level, hook = logging.root.manager.disable, sys.unraisablehook
        sys.unraisablehook = functools.partial(_unless_late, hook)
        logging.disable(logging.ERROR)  # Orbax logs a traceback for each array that fails.
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with ocp.CheckpointManager(self.path, options=options) as manager:
                yield ocp, manager
        except InputError:
            raise
        except Exception as error:  # Orbax and TensorStore wrap a failed write in several types.
            root, hook = error.__cause__ or error, sys.unraisablehook  # More failures may follow.
            cause = getattr(root, "strerror", None) or str(root).strip().partition("\n")[0][:200]
            raise failure(f"cannot {verb} the checkpoint in {self.path}: {cause}") from error
        finally:
            logging.disable(level)
            sys.unraisablehook = hook


def to_log(notes: Any) -> Any:
    """Plain data in the form that a log takes."""
    if isinstance(notes, jax.Array | np.ndarray | np.generic):
        return np.asarray(notes)[()]
    if type(notes) in (list, tuple):
        return [type(notes).__name__, *map(to_log, notes)]
    if isinstance(notes, dict):
        return ["dict", *map(to_log, notes.items())]
    if notes is None or type(notes) in (bool, int, float, str):
        return notes
    raise InputError(
        f"a checkpoint cannot hold a {type(notes).__name__}: let on_round return only numbers, "
        "text, arrays, and lists, tuples and dicts of them"
    )


def from_log(stored: Any) -> Any:
    """The inverse of `to_log`."""
    if not isinstance(stored, list):
        return stored
    return {"list": list, "tuple": tuple, "dict": dict}[stored[0]](map(from_log, stored[1:]))


def _check_room(folder: Path, size: int) -> None:
    """Raise if so many bytes cannot be written, before Orbax fails in the background."""
    with tempfile.TemporaryFile(dir=folder) as probe:
        if sys.platform == "linux":
            os.posix_fallocate(probe.fileno(), 0, size)
        else:
            probe.write(bytes(size))


def _unless_late(show: Callable[[Any], Any], report: Any) -> None:
    """Once a damaged array has failed, the others report to a closed event loop, in tracebacks."""
    if str(report.exc_value) != "Event loop is closed":
        show(report)


def _checksum(record: dict[str, Any], arrays: dict[str, Any]) -> str:
    text = json.dumps([record, sorted(arrays)], sort_keys=True).encode()
    return fingerprint((np.frombuffer(text, np.uint8), arrays))


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _to_host(leaf: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)


def _shapes(leaves: list[Any]) -> list[list[int]]:
    return [list(np.shape(leaf)) for leaf in leaves]


def _like(old: Any, new: Any) -> Any:
    if new is None or not np.size(old):
        return old
    if _is_key(old):
        return jax.random.wrap_key_data(new, impl=jax.random.key_impl(old))
    return jnp.asarray(new) if isinstance(old, jax.Array) else np.asarray(new)[()]
