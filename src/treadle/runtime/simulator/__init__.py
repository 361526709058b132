"""A device that runs the kernels of a CUDA module on the CPU, and reports their faults."""

from treadle.runtime.simulator.backend import Simulator

__all__ = ["Simulator"]
