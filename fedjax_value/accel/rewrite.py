"""Swap the convolutions and pooling inside any JAX function for forms that suit a CPU.

Inside a loop, the gradient of `lax.conv` misses XLA's fast CPU kernel and runs many times
slower. Users' own models meet that too, so the cure works on the traced program, not on a layer.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun

from fedjax_value.accel import attempt
from fedjax_value.accel.convolution import Forms, convolution_form, pooling_form

try:
    from jax.extend.core import jaxprs_in_params
except ImportError:  # Before JAX 0.10.
    from jax.core import jaxprs_in_params  # pyright: ignore


def for_cpu(
    fn: Callable,
    *,
    differentiated: bool = True,
    patches: bool = True,
    fourier: bool = True,
    pooling: bool = True,
) -> Callable:
    """Return a function equal to `fn` up to rounding, and faster on a CPU if it convolves.

    `fv.fedavg` and `fv.RoundGame` do this themselves. Use it in a training loop of your own.
    The result can be differentiated forwards, backwards and repeatedly. If `fn` cannot be traced
    or rewritten, it is called as it is, and a warning is logged.

    Args:
        fn: A function of pytrees of arrays.
        differentiated: False picks the forms that are fastest when no gradient is taken.
        patches, fourier, pooling: The switches that `fv.Execution` describes.
    """
    rows = patches and not differentiated
    forms = Forms(patches and differentiated, fourier, pooling and differentiated, rows)

    def rewritten(*args: Any) -> Any:
        traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        outputs = jaxpr_as_fun(_rewrite(traced, forms))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    def either(*args: Any) -> Any:
        if jax.config.values["jax_disable_jit"]:  # Somebody wants to step through their own code.
            return fn(*args)
        return attempt("convolutions and pooling", lambda: rewritten(*args), lambda: fn(*args))

    return either if any(forms) else fn


def primitives(program: Jaxpr) -> Iterator[str]:
    """The names of a traced program's operations in their order, with those of its subprograms."""
    for equation in program.eqns:
        yield equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            yield from primitives(inner)


def _rewrite(value: Any, forms: Forms) -> Any:
    """Rewrite the programs in an equation's parameter. If none changes, return `value` itself."""
    if isinstance(value, Jaxpr):
        equations = [_rewrite_equation(equation, forms) for equation in value.eqns]
        return value if _same(equations, value.eqns) else value.replace(eqns=equations)
    if isinstance(value, ClosedJaxpr):
        jaxpr = _rewrite(value.jaxpr, forms)
        return value if jaxpr is value.jaxpr else value.replace(jaxpr=jaxpr)
    if type(value) is tuple:  # The branches of a cond.
        members = tuple(_rewrite(member, forms) for member in value)
        return value if _same(members, value) else members
    return value


def _rewrite_equation(equation: JaxprEqn, forms: Forms) -> JaxprEqn:
    operands: list[Any] = [var.aval for var in equation.invars]
    form = None
    if equation.primitive is jax.lax.conv_general_dilated_p:
        form = convolution_form(operands[0], operands[1], equation.params, forms)
    elif equation.primitive is jax.lax.reduce_window_max_p and forms.pooling:
        form = pooling_form(operands[0], equation.params)
    if form is not None:
        # Under `jit` the new form is a single equation, which can take the old one's variables.
        call = jax.jit(functools.partial(form, **equation.params))
        (replacement,) = jax.make_jaxpr(call)(*operands).eqns
        return replacement.replace(invars=equation.invars, outvars=equation.outvars)
    params = {name: _rewrite(value, forms) for name, value in equation.params.items()}
    unchanged = _same(params.values(), equation.params.values())
    return equation if unchanged else equation.replace(params=params)


def _same(new: Any, old: Any) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))
