"""Values for single samples: Ripple Shapley, its parts, and exact influence."""
