"""Rerun one case, or survey many."""

import argparse
import faulthandler
import sys

from .cases import run_case
from .survey import survey


def main():
    parser = argparse.ArgumentParser(prog="python -m random_programs", description=__doc__)
    parser.add_argument("seed", type=int, help="the case to run, or the first of several")
    parser.add_argument("--count", type=int, help="survey this many consecutive seeds")
    options = parser.parse_args()
    if options.count:
        sys.exit(0 if survey(range(options.seed, options.seed + options.count)) else 1)
    faulthandler.enable()
    print(run_case(options.seed).script, end="")


if __name__ == "__main__":
    main()
