"""Surrogate Shapley: the Shapley value of a cheap stand-in that is fitted to Duo's evaluations."""
