"""What is done with values: who trains, how updates are weighted, and who is paid."""

from fedjax_value.policies.adaptive import afedsv, afedsv_plus
from fedjax_value.policies.selection import duo_selection, s_fedavg
from fedjax_value.policies.weighting import fedprox, fedsv, fitted, ripple_weights

__all__ = [
    "afedsv",
    "afedsv_plus",
    "duo_selection",
    "fedprox",
    "fedsv",
    "fitted",
    "ripple_weights",
    "s_fedavg",
]
