"""FedJAX's FedAvg, in an environment of its own: `python fedjax_peer.py ARRAYS.npz BATCH_SIZE`.

The file has x, y, offsets, and the kernels and biases of an `fv.models` network in order. For each
line that it reads, it trains one round of one epoch and prints the seconds.
"""

import sys
import time

import fedjax
import jax
import numpy as np


def losses(params: list[jax.Array], batch: dict[str, jax.Array], key: jax.Array) -> jax.Array:
    x = batch["x"]
    for layer, (kernel, bias) in enumerate(zip(params[::2], params[1::2], strict=True)):
        x = jax.nn.relu(x) if layer else x
        if kernel.ndim == 2:
            x = x.reshape(len(x), -1) @ kernel + bias
            continue
        layout, window = ("NHWC", "HWIO", "NHWC"), (1, 2, 2, 1)
        x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=layout)
        x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, window, "VALID") + bias
    return fedjax.metrics.unreduced_cross_entropy_loss(batch["y"], x)


if __name__ == "__main__":
    jax.tree_map = jax.tree.map  # FedJAX 0.0.17 uses the old name. So both sides run on one JAX.
    arrays = dict(np.load(sys.argv[1]))
    x, y, offsets = (arrays.pop(name) for name in ("x", "y", "offsets"))
    parts = zip(np.split(x, offsets[1:-1]), np.split(y, offsets[1:-1]), strict=True)
    clients = [
        (name, fedjax.ClientDataset({"x": x, "y": y}), jax.random.PRNGKey(name))
        for name, (x, y) in enumerate(parts)
    ]
    batches = fedjax.ShuffleRepeatBatchHParams(batch_size=int(sys.argv[2]), num_epochs=1)
    rule = fedjax.algorithms.fed_avg.federated_averaging(
        fedjax.grad(losses), fedjax.optimizers.sgd(0.05), fedjax.optimizers.sgd(1.0), batches
    )
    state = rule.init(jax.device_put([*arrays.values()]))
    for _ in sys.stdin:
        began = time.perf_counter()
        jax.block_until_ready(rule.apply(state, clients)[0].params)
        print(time.perf_counter() - began, flush=True)
