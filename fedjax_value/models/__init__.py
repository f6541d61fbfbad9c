"""The papers' models, in Flax."""

from fedjax_value.models.networks import CNN, MLP, duo_cnn, ripple_cnn

__all__ = ["CNN", "MLP", "duo_cnn", "ripple_cnn"]
