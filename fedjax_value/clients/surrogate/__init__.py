"""Surrogate Shapley: the Shapley value of a cheap game that is fitted to Duo's evaluations."""
