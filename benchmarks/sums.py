"""The time and the error of default sums, over those of a plain loop and of NumPy.

The plain loop is hand-written, and adds each term to one accumulator of the output's dtype.
"""

import statistics

import numpy as np
from operators.timing import seconds

import treadle
from treadle import te, tir

ROUNDS = 9
# The inputs' shapes, the output's, the count of terms, one term, and NumPy's way.
CASES = {
    "all of 4M": ([(1 << 22,)], (1,), 1 << 22, lambda x, i, k: x[k], lambda x: x.sum()),
    "rows of 4096": ([(1000, 4096)], (1000,), 4096, lambda x, i, k: x[i, k], lambda x: x.sum(1)),
    "rows of 100": ([(40000, 100)], (40000,), 100, lambda x, i, k: x[i, k], lambda x: x.sum(1)),
    "columns of 4096": ([(4096, 1000)], (1000,), 4096, lambda x, j, k: x[k, j], lambda x: x.sum(0)),
    "matmul 250": (
        [(250, 250)] * 2,
        (250, 250),
        250,
        lambda a, b, i, j, k: a[i, k] * b[k, j],
        np.matmul,
    ),
}


def default_sum(inputs, shape, length, term) -> te.Tensor:
    k = te.reduce_axis((0, length), "k")
    return te.compute(shape, lambda *at: te.sum(term(*inputs, *at, k), axis=k), name="out")


def plain_loop(inputs, shape, length, term) -> te.Tensor:
    dtype = inputs[0].dtype

    def code(ins, outs):
        ib = tir.ir_builder.create()
        *operands, out = map(ib.buffer_ptr, (*ins, *outs))

        def visit(at: tuple) -> None:
            if len(at) < len(shape):
                with ib.for_range(0, shape[len(at)]) as index:
                    visit((*at, index))
                return
            accumulator = ib.allocate(dtype, 1, "accumulator", scope="local")
            accumulator[0] = tir.const(0, dtype)
            with ib.for_range(0, length, "k") as k:
                accumulator[0] += term(*operands, *at, k)
            out[at] = accumulator[0]

        visit(())
        return ib.get()

    return te.extern(shape, inputs, code, name="out", dtype=dtype)


def compiled(out: te.Tensor, inputs: list[te.Tensor]):
    kernel = treadle.build(te.create_schedule(out.op), [*inputs, out])
    result = np.empty([int(size) for size in out.shape], str(out.dtype))

    def call(*arrays: np.ndarray) -> np.ndarray:
        kernel(*arrays, result)
        return result

    return call


def measure(dtype: str, shapes, shape, length, term, numpy) -> tuple[list[float], list[float]]:
    """The default's time over the plain loop's and NumPy's, and the errors of all three."""
    rng = np.random.default_rng(0)
    # Small enough that no float16 sum overflows.
    arrays = [rng.uniform(0, min(1, 1e4 / length), each).astype(dtype) for each in shapes]
    inputs = [te.placeholder(each, dtype, f"x{at}") for at, each in enumerate(shapes)]
    outs = [declare(inputs, shape, length, term) for declare in (default_sum, plain_loop)]
    calls = [*(compiled(out, inputs) for out in outs), numpy]
    exact = numpy(*(each.astype("float64") for each in arrays))
    errors = [float(np.abs(call(*arrays) / exact - 1).max()) for call in calls]
    rounds = [[seconds(call, *arrays) for call in calls] for _ in range(ROUNDS)]
    return [statistics.median(each[0] / each[at] for each in rounds) for at in (1, 2)], errors


def main() -> None:
    print(f"{'':24}{'time over':>18}{'error over':>20}{'largest':>12}")
    print(f"{'':24}{'plain':>9}{'NumPy':>9}{'plain':>11}{'NumPy':>9}{'rel. error':>12}")
    for dtype in ("float32", "float16"):
        for name, case in CASES.items():
            (over_plain, over_numpy), (error, plain, numpy) = measure(dtype, *case)
            print(
                f"{dtype} {name:16}{over_plain:9.2f}{over_numpy:9.2f}"
                f"{error / plain:11.2g}{error / numpy:9.2g}{error:12.1e}"
            )


if __name__ == "__main__":
    main()
