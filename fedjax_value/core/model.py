"""What the library needs to know about a model."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from fedjax_value.core import trees
from fedjax_value.core.checks import InputError
from fedjax_value.core.records import Static
from fedjax_value.core.trees import PyTree

Apply = Callable[[PyTree, Any], Any]
TrainApply = Callable[[PyTree, Any, Array, Array], tuple[Any, PyTree]]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A model that behaves differently in training, or of which only a part is trained.

    Its leaves are of three kinds. *Trained* ones get gradients, are averaged, and make the Gram
    matrix. *Statistics* are the others that `train_apply` changes, and are only averaged. All the
    rest are *frozen*: they are held once, however many clients there are.

    Attributes:
        apply: `apply(params, x) -> outputs`, for evaluation. A row's outputs must not depend on
            the other rows, since the validation set is evaluated in pieces.
        train_apply: `train_apply(params, x, key, mask) -> (outputs, params)`. `mask` marks the
            real samples of a padded batch. The returned `params` carry new statistics; their
            trainable leaves are ignored. None trains with `apply`.
        trainable: Which leaves get gradients: a pytree of booleans that is a prefix of `params`,
            such as `{"params": True, "batch_stats": False}`, or a function from `params` to one.
            None means every float leaf.
    """

    apply: Apply
    train_apply: TrainApply | None = None
    trainable: Any = None

    def _identity(self) -> tuple[Any, ...]:
        flags, structure = jax.tree.flatten(self.trainable)
        return self.apply, self.train_apply, tuple(flags), structure

    def __hash__(self) -> int:
        return hash(self._identity())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and self._identity() == other._identity()

    def trainable_part(self, params: PyTree, tree: PyTree = None) -> PyTree:
        """`tree` (by default `params`), with None in place of each leaf that is not trained."""
        part = trees.floats(params, params if tree is None else tree)
        if self.trainable is None:
            return part
        flags = self.trainable(params) if callable(self.trainable) else self.trainable
        return jax.tree.map(
            lambda flag, branch: branch if flag else jax.tree.map(lambda _: None, branch),
            flags,
            part,
        )

    def moving_part(self, params: PyTree, x: PyTree, rows: int) -> PyTree:
        """`params`, with None for each frozen leaf. A batch is so many `rows` like those of `x`."""
        trained = self.trainable_part(params)
        if self.train_apply is None:
            return trained
        leaves, structure = jax.tree.flatten(params)
        changed = _changed.eval_shape(self, params, x, rows).value
        kept = [leaf if moves else None for leaf, moves in zip(leaves, changed, strict=True)]
        return jax.tree.map(
            lambda _, own, other: other if own is None else own,
            *(params, trained, structure.unflatten(kept)),
        )

    def differentiating(self, params: PyTree, part: PyTree) -> "Model":
        """The model in evaluation mode, with the leaves that `part` has as its trainable ones."""
        return Model(self.apply, None, jax.tree.map(lambda _, leaf: leaf is not None, params, part))

    def train(self, params: PyTree, x: Any, key: Array, mask: Array) -> tuple[Any, PyTree]:
        """The outputs in training mode, and `params` with its new statistics."""
        if self.train_apply is None:
            return self.apply(params, x), params
        return self.train_apply(params, x, key, mask)


@functools.partial(jax.jit, static_argnums=(0, 3))
def _changed(model: Model, params: PyTree, x: PyTree, rows: int) -> Static:
    """For each leaf, whether a training step gives back anything but the leaf itself."""
    batch = jax.tree.map(lambda leaf: jnp.zeros((rows, *leaf.shape[1:]), leaf.dtype), x)
    after = model.train(params, batch, jax.random.key(0), jnp.ones(rows, bool))[1]
    pairs = zip(jax.tree.leaves(params), jax.tree.leaves(after), strict=True)
    return Static(tuple(old is not new for old, new in pairs))


@functools.partial(jax.jit, static_argnums=0)
def forward(model: Model, params: PyTree, x: Any) -> Any:
    """`model.apply`, traced once for each shape of the arguments."""
    return model.apply(params, x)


def as_model(model: Model | Apply) -> Model:
    """Accept a plain `apply` function wherever a `Model` is taken."""
    if isinstance(model, Model):
        return model
    if not callable(model):
        raise InputError(f"a model is apply(params, x) or an fv.Model, not {type(model).__name__}")
    return Model(model)
