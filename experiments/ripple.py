"""Ripple Shapley on real images: `python experiments/ripple.py`. See `--help`."""

from fedjax_value.cli import launch, ripple

if __name__ == "__main__":
    launch(ripple.Ripple, ripple.main)
