"""Moving arrays between one device and a mesh, which may span `jax.distributed` processes.

Callers only ever see ordinary arrays of their own process. Those are the same in every process,
except where a function here says otherwise.
"""

import functools
import weakref
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fedjax_value.core.trees import PyTree

_replicas: dict[tuple[int, Mesh], jax.Array] = {}


@functools.cache
def mesh_of(devices: tuple[Any, ...]) -> Mesh:
    """The devices along one axis."""
    return Mesh(np.array(devices), ("devices",))


def replicated(tree: PyTree, mesh: Mesh) -> PyTree:
    """A copy on every device. A JAX array is copied once, however many rounds use it."""

    def replicate(leaf: Any) -> jax.Array:
        if (key := (id(leaf), mesh)) in _replicas:
            return _replicas[key]
        # Whatever is kept must not hold `leaf` itself, or that would never be freed.
        copies = [jax.device_put(leaf, device, may_alias=True) for device in mesh.local_devices]
        whole = NamedSharding(mesh, PartitionSpec())
        replica = jax.make_array_from_single_device_arrays(np.shape(leaf), whole, copies)
        if isinstance(leaf, jax.Array):
            _replicas[key] = replica
            weakref.finalize(leaf, _replicas.pop, key)
        return replica

    return jax.tree.map(replicate, tree)


def local(tree: PyTree) -> PyTree:
    """This process's copy of arrays that every device of a mesh holds."""
    return jax.tree.map(lambda leaf: leaf.addressable_data(0), tree)


def gathered(tree: PyTree) -> PyTree:
    """A stack of the arrays of all the processes, in their order. All must call this."""
    return local(_across_processes(tree, _same))


def summed(tree: PyTree) -> PyTree:
    """The sum of the arrays of all the processes. All must call this."""
    return local(_across_processes(tree, _total))


def _across_processes(tree: PyTree, reduce: Any) -> PyTree:
    firsts = {device.process_index: device for device in reversed(jax.devices())}
    mesh = mesh_of(tuple(firsts[process] for process in sorted(firsts)))

    def stacked(leaf: Any) -> jax.Array:
        own = jax.device_put(leaf[None], mesh.local_devices[0])
        split = NamedSharding(mesh, PartitionSpec("devices"))
        return jax.make_array_from_single_device_arrays((mesh.size, *leaf.shape), split, [own])

    whole = NamedSharding(mesh, PartitionSpec())
    return jax.jit(reduce, out_shardings=whole)(jax.tree.map(stacked, tree))


def _same(stack: PyTree) -> PyTree:
    return stack


def _total(stack: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.sum(0, dtype=leaf.dtype), stack)
