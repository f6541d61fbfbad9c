"""Pytree algebra, metrics, the one batched map and argument checks."""
