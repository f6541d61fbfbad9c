"""DuoShapley on real images: `python experiments/duo.py --users 50`. See `--help`."""

from fedjax_value.cli import duo, launch

if __name__ == "__main__":
    launch(duo.Duo, duo.main)
