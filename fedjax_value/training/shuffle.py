"""A random permutation that can be read one position at a time.

Sorting random keys would need a static length, and so would pad every client to the largest.
The swap-or-not shuffle (Hoang, Morris and Rogaway, 2012) works for a traced length, and costs a
batch only as much as the batch is long.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, UInt32

# Each pass moves a position with probability 1/2, so this many reach up to 2**24 places.
_PASSES = 24


def shuffled(
    positions: Int[Array, " b"], size: Array, seed: UInt32[Array, ""], epoch: Array, unroll: bool
) -> Int[Array, " b"]:
    """Where the permutation of `range(size)` for this seed and epoch sends `positions`.

    Unroll on an accelerator, where that makes one kernel. On a CPU, XLA would fuse the unrolled
    passes into whatever reads the rows, and repeat them for every pixel.
    """
    size = size.astype(jnp.uint32)
    salts = _hash(_hash(seed + _hash(epoch.astype(jnp.uint32))) + jnp.arange(_PASSES, dtype="u4"))

    def swap_or_not(x: Array, constants: tuple[Array, Array]) -> tuple[Array, None]:
        pivot, salt = constants
        partner = jnp.where(x <= pivot, pivot - x, pivot + size - x)
        # Both members of a pair toss the same coin, which makes the pass a bijection.
        return jnp.where(_hash(jnp.maximum(x, partner) ^ salt) >> 31, partner, x), None

    constants = _hash(salts) % size, salts
    start = positions.astype(jnp.uint32)
    return jax.lax.scan(swap_or_not, start, constants, unroll=unroll)[0].astype(jnp.int32)


def _hash(x: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """Scramble 32 bits, with the constants of MurmurHash3's last step."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
