"""Rerun one case, or survey many."""

import argparse
import faulthandler
import os
import sys
from functools import partial

from .auto_cases import run_auto_case, run_gpu_auto_case
from .cases import run_case
from .gpu_cases import run_gpu_case
from .gradient_cases import run_gradient_case
from .jit_cases import run_gpu_jit_case, run_jit_case
from .proofs import survey_proofs
from .rounding_cases import run_gpu_rounding_case, run_rounding_case
from .scan_cases import run_gpu_scan_case, run_scan_case
from .survey import survey
from .tile_cases import run_gpu_tile_case, run_tile_case


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz.random_programs", description=__doc__)
    parser.add_argument("seed", type=int, help="the case to run, or the first of several")
    parser.add_argument("--count", type=int, help="survey this many consecutive seeds")
    parser.add_argument("--gpu", action="store_true", help="draw GPU schedules, and simulate them")
    family = parser.add_mutually_exclusive_group()
    family.add_argument("--tensorize", action="store_true", help="tensorize a stage of each case")
    family.add_argument("--scan", action="store_true", help="draw recurrences")
    family.add_argument("--rounding", action="store_true", help="draw programs that round")
    family.add_argument("--jit", action="store_true", help="draw formulas for treadle.jit")
    family.add_argument("--auto", action="store_true", help="schedule with treadle.autoschedule")
    family.add_argument("--gradient", action="store_true", help="differentiate random formulas")
    other = parser.add_mutually_exclusive_group()
    other.add_argument("--opencl", action="store_true", help="run the GPU cases on OpenCL instead")
    other.add_argument("--nvrtc", action="store_true", help="also compile the GPU cases to PTX")
    parser.add_argument("--verify", action="store_true", help="only count what the verifier proves")
    options = parser.parse_args()
    if options.jit and (options.nvrtc or options.verify):
        parser.error("--jit goes with neither --nvrtc nor --verify")
    if options.gradient and (options.gpu or options.opencl or options.nvrtc):
        parser.error("--gradient runs only on the CPU")
    os.environ["TREADLE_CACHE"] = "0"  # These kernels would crowd out the user's own.
    run, run_on_gpu = run_case, run_gpu_case
    if options.tensorize:
        run, run_on_gpu = run_tile_case, run_gpu_tile_case
    if options.scan:
        run, run_on_gpu = run_scan_case, run_gpu_scan_case
    if options.rounding:
        run, run_on_gpu = run_rounding_case, run_gpu_rounding_case
    if options.jit:
        run, run_on_gpu = run_jit_case, run_gpu_jit_case
    if options.auto:
        run, run_on_gpu = run_auto_case, run_gpu_auto_case
    if options.gradient:
        run = run_gradient_case
    if options.gpu or options.opencl or options.nvrtc:
        run = partial(run_on_gpu, opencl=options.opencl, nvrtc=options.nvrtc)
    if options.count or options.verify:
        seeds = range(options.seed, options.seed + (options.count or 1))
        sys.exit(0 if (survey_proofs if options.verify else survey)(run, seeds) else 1)
    faulthandler.enable()
    print(run(options.seed).script, end="")


if __name__ == "__main__":
    main()
