"""Games over a whole training run, and not over one round."""
