"""Whether a model ends in a sigmoid or a softmax, where logits are expected.

Outputs between 0 and 1 prove nothing, since an untrained model's logits may lie there too. But
logits leave that range when the parameters are perturbed, and probabilities never do.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from fedjax_value.core import trees
from fedjax_value.core.checks import is_concrete
from fedjax_value.core.labels import logits_of
from fedjax_value.core.model import Model, forward
from fedjax_value.core.trees import PyTree

SIGMOID, SOFTMAX, LOG_SIGMOID = "a sigmoid", "a softmax", "a log-sigmoid"
ROWS = 2
"""On so many rows a model is probed."""

# The standard deviations of the perturbations.
_SCALES = np.geomspace(0.1, 1e4, 16)
# JAX's primitives for a layer, and those of which a bounded function needs one.
_LAYERS = {"dot_general", "conv_general_dilated"}
_BOUNDING = {"logistic", "exp", "exp2", "tanh", "erf", "erfc", "min", "clamp", "div"}


def suggested(outputs: Any, one_logit: bool) -> str | None:
    """The activation whose range holds all these outputs, if any. NaN is passed over."""
    z = np.asarray(outputs, np.float32)
    if not (z > 0).any():
        return LOG_SIGMOID if one_logit else None
    if (z < -1e-6).any() or (z > 1 + 1e-6).any():
        return None
    return SIGMOID if one_logit or (np.abs(z.sum(-1) - 1) > 0.02).any() else SOFTMAX


def probed(run: Callable[[PyTree], Any], params: PyTree, one_logit: bool) -> str | None:
    """The last activation of `run(params)`. Most models that have none are run once."""
    seen, found = [], None
    for own in _perturbed(params):
        with np.errstate(all="ignore"):
            seen.append(trees.as_numpy(logits_of(run(own))).astype(np.float32))
        if (found := suggested(seen, one_logit)) is None and np.any(seen):
            return None
    finite = (every := np.array(seen))[np.isfinite(every)]
    if not finite.size or not np.ptp(finite):
        return None
    # Logits too may all be negative by chance, but then they don't come close to 0.
    return None if found == LOG_SIGMOID and not (every[1:] > -1e-6).any() else found


def traced(model: Model, params: PyTree, x: PyTree, one_logit: bool) -> str | None:
    """`probed` for a JAX model, also under `jit`.

    A model that ends in a layer is not run, so nothing is compiled for it.
    """
    program, bounded = _program(model, params, x), False
    for name in _primitives(program.jaxpr):
        bounded = name in _BOUNDING or (bounded and name not in _LAYERS)
    if not bounded or not is_concrete(program.consts):
        return None
    with jax.core.eval_context():
        params, x = jax.tree.map(
            lambda leaf: leaf if is_concrete(leaf) else jnp.ones(leaf.shape, leaf.dtype),
            (params, x),
        )
        x = trees.take(x, slice(ROWS))
        return probed(lambda own: forward(model, own, x), params, one_logit)


_program = jax.make_jaxpr(forward, static_argnums=0)


def _primitives(program: Jaxpr) -> Iterator[str]:
    for equation in program.eqns:
        yield equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            yield from _primitives(inner)


def _perturbed(params: PyTree) -> Iterator[PyTree]:
    yield params
    rng = np.random.default_rng(0)

    def moved(leaf: Any, scale: float, keep_signs: bool) -> Any:
        leaf = trees.without_tensors(leaf)
        if not trees.is_float(leaf):
            return leaf
        leaf = np.asarray(leaf)
        found = leaf + scale * rng.standard_normal(leaf.shape, np.float32)
        return np.array(np.abs(found) if keep_signs and (leaf > 0).all() else found, leaf.dtype)

    for scale in _SCALES:
        for keep_signs in (True, False):  # A variance must stay positive, and a bias must not.
            yield jax.tree.map(lambda leaf, s=scale, k=keep_signs: moved(leaf, s, k), params)
