"""Dataclasses that are pytrees, and the clients' ids as one."""

import collections
import dataclasses
import hashlib
import json
import numbers
from collections.abc import Iterable
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Array, UInt8, UInt32

from fedjax_value.core.checks import InputError

T = TypeVar("T")

STATIC = {"static": True}
"""Field metadata for callables and counts, which `jit` specialises on instead of tracing."""
Id = int | str


def pytree(cls: type[T]) -> type[T]:
    """Register a frozen dataclass as a pytree.

    Unlike `jax.tree_util.register_dataclass`, this rebuilds an instance without calling
    `__init__`. JAX fills pytrees with placeholders, which a constructor's checks would refuse.
    """
    fields = dataclasses.fields(cls)  # pyright: ignore[reportArgumentType]
    static = [field.name for field in fields if field.metadata.get("static")]
    traced = [field.name for field in fields if field.name not in static]

    def flatten(record: T) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children = [(jax.tree_util.GetAttrKey(name), vars(record)[name]) for name in traced]
        return children, tuple(getattr(record, name) for name in static)

    def unflatten(constants: Any, children: Any) -> T:
        record = object.__new__(cls)
        assign(record, **dict(zip(static + traced, (*constants, *children), strict=True)))
        return record

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    return cls


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """Carries a finding about shapes out of a jitted function's `eval_shape`, which caches it."""

    value: Any


def assign(record: Any, **values: Any) -> None:
    """Set fields of a frozen dataclass while it is being built."""
    vars(record).update(values)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Roster:
    """The ids of n clients, in order.

    Attributes:
        text: Each id as JSON, padded with spaces.
        codes: A 64-bit hash of each id, on which that client's randomness is keyed.
    """

    text: UInt8[Array, "n width"]
    codes: UInt32[Array, "n 2"]

    @classmethod
    def of(cls, ids: Iterable[Id]) -> "Roster":
        """Encode distinct ids, each a string or an integer of any size."""
        names = [json.dumps(name).encode() for name in _distinct(ids)]
        width = -(-max(map(len, names), default=1) // 32) * 32
        text = b"".join(name.ljust(width) for name in names)
        codes = b"".join(hashlib.blake2b(name, digest_size=8).digest() for name in names)
        return cls(
            jax.device_put(np.frombuffer(text, np.uint8).reshape(-1, width)),
            jax.device_put(np.frombuffer(codes, "<u4").reshape(-1, 2)),
        )

    @property
    def ids(self) -> tuple[Id, ...]:
        """The ids as they were given. Not available under `jit`."""
        return tuple(json.loads(row.tobytes()) for row in np.asarray(self.text))

    def positions(self, ids: Iterable[Id]) -> np.ndarray:
        """Where each of `ids` stands."""
        known = {name: position for position, name in enumerate(self.ids)}
        ids = _distinct(ids)
        if missing := [name for name in ids if name not in known]:
            raise InputError(f"no client has the id {missing[0]!r}")
        return np.array([known[name] for name in ids], np.int32)


def client_keys(key: Array, codes: UInt32[Array, "n 2"]) -> Array:
    """A key for each client that depends on its id, and not on its position or its company."""
    return jax.vmap(lambda c: jax.random.fold_in(jax.random.fold_in(key, c[0]), c[1]))(codes)


def _distinct(ids: Iterable[Id]) -> list[Id]:
    names = []
    for name in np.asarray(ids).tolist() if isinstance(ids, jax.Array) else ids:
        if not isinstance(name, str | numbers.Integral):
            raise InputError(f"a client id is a string or an integer, not {name!r}")
        names.append(str(name) if isinstance(name, str) else int(name))
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise InputError(f"the client id {repeated[0]!r} is given twice")
    return names
