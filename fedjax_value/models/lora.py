"""Low-rank adapters whose products are averaged, where plain FedAvg averages their factors.

The products B_i·A_i of all the clients lie in the span of the A_i's rows. With an orthonormal basis
Q of that span as everybody's A, each is C_i·Q. A mean of the products is then a mean of the C_i, so
the round becomes an ordinary one of a higher rank, whose Gram matrix is that of the products.
"""

import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from fedjax_value.core import trees
from fedjax_value.core.checks import InputError
from fedjax_value.core.trees import PyTree
from fedjax_value.data.sources.weights import Adapters
from fedjax_value.models.host import is_a

# peft's names, whose factors are [rank, in] and [out, rank]; and NNX's, which are the transposes.
_FIRST = re.compile(r"(?<=lora_)(embedding_)?[Aa]\b")
_SECOND = re.compile(r"lora_(?:embedding_)?B\b\.?([^.]*)")


def scales_of(saved: Any) -> dict[str, float]:
    """By the name of each second factor, what its product is multiplied by, where that is known.

    That is so for a PyTorch module, and for the arrays of a folder of peft's.
    """
    if not is_a(saved, "torch.Module"):
        return saved.scales if isinstance(saved, Adapters) else {}
    found = {}
    for path, layer in saved.named_modules():
        if not (hasattr(layer, "lora_B") and hasattr(layer, "scaling")):
            continue
        for name, _ in layer.named_parameters(path):
            if second := _SECOND.search(name):
                # peft has a scale for each of a layer's adapters.
                by_adapter = isinstance(layer.scaling, dict)
                found[name] = float(layer.scaling[second[1]] if by_adapter else layer.scaling)
    return found


def rescaled(arrays: Any, scales: dict[str, float], used: dict[str, float]) -> Any:
    """Adapters that were trained with `scales`, for a model that multiplies by those `used`."""
    changed = (name for name in scales if name in arrays and scales[name] != used[name])
    return arrays | {n: trees.widened_on_host(arrays[n]) * (scales[n] / used[n]) for n in changed}


def as_products(params: PyTree, models: Sequence[PyTree]) -> tuple[PyTree, list[PyTree]]:
    """The global model and the clients', with other factors of the same products.

    A client's model is like `params`, with None for a leaf that it did not send.
    """
    paths, structure = jax.tree.flatten_with_path(params)
    places = {jax.tree_util.keystr(path): place for place, (path, _) in enumerate(paths)}
    start, *others = every = [structure.flatten_up_to(tree) for tree in (params, *models)]
    firsts = [name for name in places if _FIRST.search(name)]
    if not firsts:
        raise InputError("the model has no adapters named lora_A and lora_B, or lora_a and lora_b")
    for name in firsts:
        second = _FIRST.sub(lambda found: found[0][:-1] + {"A": "B", "a": "b"}[found[0][-1]], name)
        if second not in places or np.ndim(start[places[name]]) != 2:
            raise InputError(f"{name} must be a matrix, beside its other factor {second}")
        oriented = np.transpose if "lora_a" in name else np.asarray
        downs, ups = (
            [oriented(np.asarray(start[p] if m[p] is None else m[p], float)) for m in every]
            for p in (places[name], places[second])
        )
        # A client that is not finite stays so, and is excluded, but must not spoil the basis.
        finite = [down for down in downs if np.isfinite(down).all()]
        basis = np.linalg.qr(np.concatenate(finite).T)[0].T
        with np.errstate(invalid="ignore", over="ignore"):
            for leaves, down, up in zip(every, downs, ups, strict=True):
                leaves[places[second]] = oriented(up @ (down @ basis.T)).astype("f4")
                leaves[places[name]] = oriented(basis).astype("f4") if leaves is start else None
    return structure.unflatten(start), [structure.unflatten(leaves) for leaves in others]
