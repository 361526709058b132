"""treadle.ops against the fastest of NumPy, SciPy, PyTorch and Halide, in float32.

    pip install ".[bench]" && python benchmarks/operators [--chart FILE.png] [MATRIX.mtx ...]

Every result is checked against float64 first. Each library allocates its result inside its time.
With a CUDA GPU, it also compares with cuBLAS, cuSPARSE and PyTorch's kernels, through PyTorch.
"""

import argparse
import os

SECTIONS = "matmul", "spmm", "sddmm", "softmax", "layer_norm", "conv2d", "overheads"
THREAD_VARIABLES = "TREADLE", "OMP", "OPENBLAS", "MKL", "HL"


def main():
    parser = argparse.ArgumentParser(prog="operators", description=__doc__)
    parser.add_argument("matrices", nargs="*", help="Matrix Market files, beside a generated graph")
    parser.add_argument("--only", choices=SECTIONS, action="append", help="may be repeated")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--chart", help="draw the ratios in this picture")
    options = parser.parse_args()
    # The libraries read these as they load. Build times must not come from the cache.
    os.environ |= {f"{name}_NUM_THREADS": str(options.threads) for name in THREAD_VARIABLES}
    os.environ["TREADLE_CACHE"] = "0"
    from report import run

    run(options.only or SECTIONS, options)


if __name__ == "__main__":
    main()
