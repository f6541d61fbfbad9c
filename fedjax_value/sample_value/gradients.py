"""Per-sample gradients and Hessian products."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array

from fedjax_value.core import trees
from fedjax_value.core.batching import batched_map
from fedjax_value.core.checks import check_samples
from fedjax_value.core.execution import AUTO, Execution
from fedjax_value.core.metrics import Loss, check_labels, cross_entropy
from fedjax_value.core.model import Apply, Model, as_model
from fedjax_value.core.objective import Objective
from fedjax_value.core.trees import PyTree


def per_sample_gradients(
    apply: Model | Apply,
    params: PyTree,
    x: PyTree,
    y: PyTree,
    *,
    loss: Loss = cross_entropy,
    execution: Execution = AUTO,
) -> PyTree:
    """The gradient of each sample's loss: `vmap(grad)`, a chunk at a time.

    The result is like `params`, with a leading sample axis, and zeros for leaves that are not
    trained. The model is in evaluation mode. It takes samples × parameters of memory, which is why
    the valuation methods take dot products with these gradients and never form them.
    """
    model, params = as_model(apply), trees.as_arrays(params)
    data = trees.as_inputs(x), trees.as_inputs(y)
    count = check_samples("the samples", *data)
    check_labels(loss, model, params, *data)
    execution.require(
        count * trees.num_bytes(params), f"the gradients of {count} samples", "pass fewer at a time"
    )
    gradient = Partial(_gradient, Objective(model, loss, execution), params)
    return batched_map(gradient, data, execution)


def hvp(fn: Callable[[PyTree], Array], params: PyTree, vector: PyTree) -> PyTree:
    """The Hessian of the scalar `fn` at `params`, times `vector`: the jvp of its gradient.

    Leaves that are not floats are held fixed, and give zeros.
    """
    params = trees.as_arrays(params)
    point = trees.floats(params, params)
    tangent = trees.cast_like(point, trees.floats(params, vector))
    gradient = jax.grad(lambda part: fn(trees.overlay(params, part)))
    return _filled(params, jax.jvp(gradient, (point,), (tangent,))[1])


def _gradient(objective: Objective, params: PyTree, sample: Any) -> PyTree:
    batch = jax.tree.map(lambda leaf: leaf[None], sample)
    trainable = objective.model.trainable_part(params)
    return _filled(params, jax.grad(lambda p: objective.losses(p, params, batch).sum())(trainable))


def _filled(params: PyTree, part: PyTree) -> PyTree:
    return trees.overlay(jax.tree.map(jnp.zeros_like, params), part)
