"""Trains an MLP and a margin head on scikit-learn's digits, and tests the exported file.

This is `arctune demo`. The recipe is in pyplugins/arctune/cli/demo.py, so that it gets installed.
"""

import sys

from arctune.cli import main
from arctune.cli.demo import train_and_test as run

__all__ = ["run"]

if __name__ == "__main__":
    raise SystemExit(main(["demo", *sys.argv[1:]]))
