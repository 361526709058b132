"""Plain formulas under treadle.jit, against the fastest peer.

    pip install ".[bench]" && python benchmarks/race [--chart FILE.png] [SECTION] [NAME ...]

forward    against PyTorch, eager and compiled
train      the same, with the backward pass
stencils   against Halide's two autoschedulers, and parallel Numba
sizes      at symbolic and at prime sizes, against Treadle at the round constant size

With --gpu, forward or train runs on the first CUDA GPU, and each row is written as it ends.
Every result is checked against PyTorch in float64, and every cache starts empty.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

THREAD_VARIABLES = "TREADLE", "OMP", "OPENBLAS", "MKL", "HL", "NUMBA"


def main():
    parser = argparse.ArgumentParser("race", None, __doc__, None, [], argparse.RawTextHelpFormatter)
    sections = "forward", "train", "stencils", "sizes"
    parser.add_argument("section", nargs="?", choices=sections, default="forward")
    parser.add_argument("names", nargs="*", help="only these formulas")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--chart", help="draw the ratios in this picture")
    parser.add_argument("--gpu", action="store_true", help="race on a CUDA GPU")
    parser.add_argument("--out", default="race.csv", help="with --gpu (default: %(default)s)")
    parser.add_argument("--minutes", type=float, default=7.5, help="with --gpu, the time limit")
    options, started = parser.parse_intermixed_args(), time.monotonic()
    if options.gpu and (options.section not in sections[:2] or options.chart):
        parser.error("--gpu goes with forward or train, and draws no chart")
    sys.path.append(str(Path(__file__).parent.parent / "operators"))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # The libraries read these as they load.
        os.environ |= {f"{name}_NUM_THREADS": str(options.threads) for name in THREAD_VARIABLES}
        os.environ |= {"TREADLE_CACHE": "0", "TORCHINDUCTOR_CACHE_DIR": folder}
        if options.gpu:
            os.environ |= {"TRITON_CACHE_DIR": folder, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
            import gpu

            sys.exit(gpu.run(options, started))
        from contests import run

        run(options)


if __name__ == "__main__":
    main()
