"""What clients send in a round, and what a valuation says of it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from fedjax_value.core import trees
from fedjax_value.core.checks import InputError
from fedjax_value.core.records import pytree
from fedjax_value.core.trees import PyTree


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Round:
    """One round's local training, before aggregation.

    Attributes:
        params: The global model that the clients started from.
        cohort: Each participant's position in `Clients`. -1 marks an empty slot, of size 0.
        updates: Like `params`, with a leading cohort axis: local model minus global model.
            Leaves that are not floats are zeros, and are ignored.
        sizes: Each participant's number of samples.
        index: The round's number, from 0.
        codes: The hashes of the participants' ids, to key randomness on.
    """

    params: PyTree
    cohort: Int[Array, " m"]
    updates: PyTree
    sizes: Array
    index: Int[Array, ""]
    codes: UInt32[Array, "m 2"]

    @property
    def included(self) -> Bool[Array, " m"]:
        """The participants that count: those with samples and a finite update."""
        return included(self.params, self.updates, self.sizes)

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
def included(params: PyTree, updates: PyTree, sizes: Array) -> Bool[Array, " n"]:
    """The clients that count: those with samples and a finite update."""
    return (sizes > 0) & jnp.isfinite(sizes) & trees.finite_rows(trees.floats(params, updates))
