"""Lanczos iteration that survives a breakdown.

matfree 0.6.3 has no hook for one: past the operator's rank it returns wrong eigenvalues, and
cutting its result short loses repeated ones. A restart has to happen inside the loop.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fedjax_value.core import trees, wide
from fedjax_value.core.checks import check_count
from fedjax_value.core.trees import PyTree, matmul
from fedjax_value.sample_value.lockstep import largest

# In units of the type's rounding error: what is left of a vector after projection, and an
# eigenvalue beside the largest, count as zero below these.
_BREAKDOWN, _NEGLIGIBLE = 100, 16


def top_eigenpairs(
    matvec: Callable[[PyTree], PyTree],
    like: PyTree,
    k: int,
    key: Array,
    *,
    steps: int | None = None,
) -> tuple[Float[Array, " k"], PyTree]:
    """The k eigenpairs of largest magnitude of a symmetric operator.

    Args:
        matvec: The operator, on pytrees of floats.
        like: A pytree of the shape that it takes.
        k: How many pairs. Those beyond the operator's rank or dimension are zeros.
        key: The source of the starting vectors.
        steps: How many products to take. None is 2k + 60. It is enough where the spectrum falls
            off, as a network's does; with as many as the dimension the result is exact.

    Returns:
        The values by falling magnitude, and orthonormal vectors with a leading axis k.
    """
    check_count("k", k)
    steps = 2 * k + 60 if steps is None else check_count("steps", steps, k)
    like = trees.as_arrays(like)

    def flat(vector: Array) -> Array:
        return trees.ravel(matvec(trees.unravel(like, vector)))

    values, vectors = top_pairs(flat, trees.ravel(like), k, steps, key)
    return values, jax.vmap(lambda vector: trees.unravel(like, vector))(vectors)


def top_pairs(
    matvec: Callable[[Array], Array], like: Float[Array, " d"], k: int, steps: int, key: Array
) -> tuple[Float[Array, " k"], Float[Array, "k d"]]:
    """`top_eigenpairs` on flat vectors."""
    values, rotation, basis = top_factors(matvec, like, k, steps, key)
    return values, wide.combined(rotation, [basis])


def top_factors(
    matvec: Callable[[Array], Array], like: Float[Array, " d"], k: int, steps: int, key: Array
) -> tuple[Float[Array, " k"], Float[Array, "k s"], Float[Array, "s d"]]:
    """`top_pairs`, with the vectors left as `rotation @ basis`. That saves the room for k."""
    values, rotation, basis = lanczos(matvec, jnp.zeros_like(like), steps, key)
    order = jnp.argsort(-jnp.abs(values))[:k]
    values, rotation = values[order], rotation[order]
    spare = jnp.abs(values) <= _NEGLIGIBLE * jnp.finfo(like.dtype).eps * jnp.abs(values[0])
    values, rotation = (trees.pad_rows(x, k) for x in trees.keep_rows(~spare, (values, rotation)))
    return values, rotation, basis


def lanczos(
    matvec: Callable[[Array], Array], start: Float[Array, " d"], steps: int, key: Array
) -> tuple[Float[Array, " s"], Float[Array, "s s"], Float[Array, "s d"]]:
    """Ritz values, and their vectors as the rows of `rotation @ basis`, with s = min(steps, d).

    The basis is fully reorthogonalised. Where it spans an invariant subspace, or `start` is zero,
    the iteration goes on from a random orthogonal vector.
    """
    steps = min(steps, len(start))

    def advance(step: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        basis, projected, candidate, along = carry
        vector, left = _orthonormalised(candidate, along, basis)

        def restart() -> Array:
            fresh = jax.random.uniform(jax.random.fold_in(key, step), start.shape, start.dtype)
            return _orthonormalised(fresh - 0.5, matmul(basis, fresh - 0.5), basis)[0]

        broke = left <= _BREAKDOWN * jnp.finfo(start.dtype).eps
        vector = jax.lax.cond(
            largest(broke), lambda: jnp.where(broke, restart(), vector), lambda: vector
        )
        basis, image = basis.at[step].set(vector), matvec(vector).astype(start.dtype)
        along = matmul(basis, image)
        return basis, projected.at[step].set(along), image, along

    basis, lower = (jnp.zeros((steps, width), start.dtype) for width in (len(start), steps))
    basis, lower, *_ = jax.lax.fori_loop(0, steps, advance, (basis, lower, start, lower[0]))
    scale = jnp.abs(lower).max()
    values, vectors = jnp.linalg.eigh(trees.ratio(lower + jnp.tril(lower, -1).T, scale))
    return values * scale, vectors.T, basis


def short_lanczos(
    matvec: Callable[[Array], Array], start: Float[Array, " d"], steps: int
) -> tuple[Float[Array, " s"], Float[Array, "s s"], Float[Array, "s d"]]:
    """`lanczos` by the three-term recurrence alone, which for a few steps takes half the time.

    It serves to apply a function of the operator to `start`, which survives the basis's loss of
    orthogonality. Past an invariant subspace, the basis has rows of zeros.
    """
    steps, eps = min(steps, len(start)), jnp.finfo(start.dtype).eps

    def advance(carry: tuple[Array, ...], _: None) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
        earlier, vector, link = carry
        image = matvec(vector).astype(start.dtype) - link * earlier
        own = matmul(image, vector)
        image -= own * vector
        length = jnp.sqrt(matmul(image, image))
        length = jnp.where(length <= _BREAKDOWN * eps * (jnp.abs(own) + link), 0, length)
        return (vector, image * trees.ratio(1, length), length), (vector, own, length)

    first = 0 * start, trees.unit_rows(start[None])[0], jnp.zeros((), start.dtype)
    basis, diagonal, links = jax.lax.scan(advance, first, length=steps)[1]
    links = jnp.diag(links[:-1], 1)
    values, vectors = jnp.linalg.eigh(jnp.diag(diagonal) + links + links.T)
    return values, vectors.T, basis


def _orthonormalised(vector: Array, along: Array, basis: Array) -> tuple[Array, Array]:
    """The unit vector along what `basis` does not span, and the share of its length that is.

    `along` is `basis @ vector`.
    """
    peak = jnp.abs(vector).max()  # Its square must not over- or underflow.
    vector, along = trees.ratio(vector, peak), trees.ratio(along, peak)
    before = jnp.linalg.norm(vector)
    vector -= matmul(along, basis)
    vector -= matmul(matmul(basis, vector), basis)
    after = jnp.linalg.norm(vector)
    return trees.ratio(vector, after), trees.ratio(after, before)
