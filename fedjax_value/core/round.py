"""What clients send in a round, and what a valuation says of it.

Inside the library a stack of updates has None for each frozen leaf. Users see zeros of the full
shape there, which take no memory, so that their code may treat all leaves alike.
"""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from fedjax_value.core import trees
from fedjax_value.core.checks import InputError
from fedjax_value.core.records import assign, pytree
from fedjax_value.core.trees import PyTree


class _Zeros(np.ndarray):
    """One zero, seen in any shape."""

    @property
    def at(self) -> Any:
        return jnp.asarray(self).at


def with_zeros(params: PyTree, sent: PyTree, stacked: tuple[int, ...]) -> PyTree:
    """`sent`, with zeros in place of None. `stacked` is the leading axes of its leaves."""

    def fill(leaf: Any, update: Any) -> Any:
        if update is not None:
            return update
        shape, dtype = stacked + np.shape(leaf)[len(stacked) - 1 :], jnp.result_type(leaf)
        if jnp.issubdtype(dtype, jax.dtypes.prng_key):
            return jnp.zeros(shape, dtype)
        return np.broadcast_to(np.zeros((), dtype), shape).view(_Zeros)

    return jax.tree.map(fill, params, sent)


def without_zeros(updates: PyTree) -> PyTree:
    """The inverse of `with_zeros`."""

    def is_filler(leaf: Any) -> bool:
        # Arithmetic on the zeros keeps their type, but gives them memory of their own.
        return isinstance(leaf, _Zeros) and not leaf.flags.writeable and not any(leaf.flat[:1])

    return jax.tree.map(lambda leaf: None if is_filler(leaf) else leaf, updates)


def with_placeholders(tree: PyTree, part: PyTree) -> PyTree:
    """`part`, with an empty array for each leaf that only `tree` has.

    This is the form for a state that is saved. A checkpoint lists leaves by position, and one from
    a release that stored frozen leaves whole still has each in its place.
    """
    return jax.tree.map(lambda _, leaf: np.zeros(0, "f4") if leaf is None else leaf, tree, part)


def without_placeholders(tree: PyTree) -> PyTree:
    """The inverse of `with_placeholders`."""
    return jax.tree.map(lambda leaf: None if leaf.shape == (0,) else leaf, tree)


class _Updates:
    """A field that is stored, and passed through `jit`, without the zeros that it shows."""

    def __get__(self, round: Any, owner: type) -> PyTree:
        if round is None:  # So a dataclass learns that there is no default.
            raise AttributeError("updates")
        held = vars(round)["updates"]
        if held is None or len(jax.tree.leaves(held)) == len(jax.tree.leaves(round.params)):
            return held
        return with_zeros(round.params, held, np.shape(round.cohort))

    def __set__(self, round: Any, updates: PyTree) -> None:
        assign(round, updates=without_zeros(updates))


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Round:
    """One round's local training, before aggregation.

    Attributes:
        params: The global model that the clients started from.
        cohort: Each participant's position in `Clients`. -1 marks an empty slot, of size 0.
        updates: Like `params`, with a leading cohort axis: local model minus global model.
            Frozen leaves, and those that are not floats, are zeros that take no memory.
        sizes: Each participant's number of samples.
        index: The round's number, from 0.
        codes: The hashes of the participants' ids, to key randomness on.
        server_state: The state of the server's optimiser before the round, if it has one.
    """

    params: PyTree
    cohort: Int[Array, " m"]
    updates: PyTree
    sizes: Array
    index: Int[Array, ""]
    codes: UInt32[Array, "m 2"]
    server_state: PyTree = None

    if not TYPE_CHECKING:  # A checker would take it for a default.
        updates = _Updates()

    @property
    def sent(self) -> PyTree:
        """`updates`, with None for the leaves that are frozen or are not floats."""
        return trees.floats(self.params, vars(self)["updates"])

    @property
    def included(self) -> Bool[Array, " m"]:
        """The participants that count: those with samples and a finite update."""
        return included(self.sent, self.sizes)

    @property
    def shares(self) -> Float[Array, " m"]:
        """The weights of plain FedAvg: each one's share of the included participants' samples."""
        return trees.shares(self.sizes.astype(float), self.included)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Estimate:
    """Values for n clients. Higher means more helpful.

    Attributes:
        values: 0 for an excluded client.
        stderr: Standard errors from sampling. Zeros mean no sampling, not an exact value.
        excluded: True where a client's size is 0 or its update is not finite.
        evaluations: How many times the real game was evaluated.
        info: What is particular to the method, such as DuoShapley's `alpha`.
    """

    values: Float[Array, " n"]
    stderr: Float[Array, " n"]
    excluded: Bool[Array, " n"]
    evaluations: Any
    info: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def valued(self) -> Bool[Array, " n"]:
        """The clients that are not excluded, and whose value is finite."""
        return ~self.excluded & jnp.isfinite(self.values)

    def places(self, cohort: Any, count: int) -> Int[Array, " m"]:
        """Where each value belongs among `count` clients, and `count` for one that is left out."""
        cohort = jnp.arange(count) if cohort is None else jnp.asarray(cohort)
        if cohort.shape != self.values.shape:
            raise InputError(
                f"the estimate has {self.values.size} values for {cohort.size} clients; "
                "pass the cohort that it was made for"
            )
        return jnp.where(self.valued & (cohort >= 0), cohort, count)


@jax.jit
def included(sent: PyTree, sizes: Array) -> Bool[Array, " n"]:
    """The clients that count: those with samples and a finite update."""
    return (sizes > 0) & jnp.isfinite(sizes) & trees.finite_rows(sent)
