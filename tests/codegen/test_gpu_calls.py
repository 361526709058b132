"""While loops, atomics and calls to device functions in hand-written kernels."""

import ml_dtypes
import numpy as np
import pytest
from scipy import special
from support.common import line, poisoned
from support.device_kernels import Program, X, backend_named, buffer, kernel, load, store
from support.gpu import source_of, spread
from support.handwritten import buffers, function_of, launched, run_on, simulate

import treadle
from treadle import te, tir
from treadle.codegen import nvrtc
from treadle.errors import CheckError, DeviceError, ExpressionError, TargetError
from treadle.ir.memory import LOCAL
from treadle.ir.stmt import Barrier, Block, While, block


def sync(ib):
    ib.emit(tir.tvm_storage_sync("shared"))


def collatz_steps(n):
    return 0 if n == 1 else 1 + collatz_steps(3 * n + 1 if n % 2 else n // 2)


def collatz(starts):
    x, steps = params = buffers(x=starts, steps=starts)
    ib, t = launched(threadIdx_x=len(starts))
    n, count = ib.allocate("int32", 1, "n"), ib.buffer_ptr(steps)
    n[0], count[t] = ib.buffer_ptr(x)[t], 0
    # Large enough for the printer to compute it ahead, under a name.
    long_way_round = sum(te.min(n[0], bound) for bound in range(2, 12))
    with ib.while_loop(long_way_round * long_way_round > 100):
        n[0] = tir.Select(n[0] % 2 > 0, 3 * n[0] + 1, n[0] // 2)
        count[t] += 1
    return function_of(ib, params, "collatz")


def tree_sum(values):
    x, total = params = buffers(x=values, total=values[:1])
    ib, t = launched(threadIdx_x=len(values))
    partial = ib.allocate("int32", len(values), "partial", scope="shared")
    gap = ib.allocate("int32", 1, "gap")
    partial[t], gap[0] = ib.buffer_ptr(x)[t], len(values) // 2
    with ib.while_loop(gap[0] > 0):
        sync(ib)
        with ib.if_scope(t < gap[0]):
            partial[t] += partial[t + gap[0]]
        gap[0] //= 2
    with ib.if_scope(t.equal(0)):
        ib.buffer_ptr(total)[0] = partial[0]
    return function_of(ib, params, "tree_sum")


def work_queue(values):
    """Threads draw tickets until there is no work left."""
    x, counter, doubled = params = buffers(x=values, counter=values[:1], doubled=values)
    ib, _, _ = launched(blockIdx_x=2, threadIdx_x=5)
    ticket, out = ib.allocate("int32", 1, "ticket"), ib.buffer_ptr(doubled)
    ticket[0] = tir.atomic_add(ib.buffer_ptr(counter)[0], 1)
    with ib.while_loop(ticket[0] < len(values)):
        out[ticket[0]] += 2 * ib.buffer_ptr(x)[ticket[0]]
        ticket[0] = tir.atomic_add(ib.buffer_ptr(counter)[0], 1)
    return function_of(ib, params, "work_queue")


def countdown(values):
    """The condition has an effect, which only some of its tests ask for."""
    params = buffers(budgets=values, steps=values)
    ib, t = launched(threadIdx_x=len(values))
    budgets, steps = map(ib.buffer_ptr, params)
    steps[t] = 0
    with ib.while_loop(te.all(steps[t] < 100, tir.atomic_add(budgets[t], -1) > 0)):
        steps[t] += 1
    return function_of(ib, params, "countdown")


def test_while_loops(runner, rng):
    target, device = runner
    x = rng.integers(1, 200, 64).astype("int32")
    module = treadle.build([collatz(x), tree_sum(x), work_queue(x), countdown(x)], target)
    budgets, steps = run_on(device, module["countdown"], x, poisoned(x))
    np.testing.assert_array_equal([budgets, steps], [np.maximum(x - 100, -1), np.minimum(x, 100)])
    steps = run_on(device, module["collatz"], x, poisoned(x))[1]
    assert steps.tolist() == list(map(collatz_steps, x.tolist()))
    assert run_on(device, module["tree_sum"], x, poisoned(x[:1]))[1] == x.sum()
    _, counter, doubled = run_on(device, module["work_queue"], x, 0 * x[:1], 0 * x)
    assert counter == 64 + 10
    np.testing.assert_array_equal(doubled, 2 * x)


def test_a_while_loop_whose_barrier_some_threads_leave_is_reported():
    out, left = buffer("out", 4, "int32"), buffer("left", 1, "int32", LOCAL)
    loop = While(load(left, 0) > 0, block([Barrier(), store(left, 0, load(left, 0) - 1)]))
    body = Block((store(left, 0, load(out, X)), loop), (left,))
    program = Program([kernel([out], body, threads=4)], backend_named("simulator"))
    with pytest.raises(DeviceError, match=r"threads 0 to 2 finished; thread 3 .* step = 2"):
        program["main_kernel"](np.array([2, 2, 2, 3], "int32"))


def histogram(keys, weights, name):
    """Through a private accumulator, then the block's bins, then the global ones."""
    dtype = str(weights.dtype)
    params = buffers(keys=keys, weights=weights, bins=weights[:8], before=weights)
    ib, group, t = launched(blockIdx_x=3, threadIdx_x=40)
    key, weight, bins, before = map(ib.buffer_ptr, params)
    own, partial = ib.allocate(dtype, 1, "own"), ib.allocate(dtype, 8, "partial", scope="shared")
    at = group * 40 + t
    own[0] = weight[at]
    before[at] = tir.atomic_add(own[0], weight[at])
    with ib.if_scope(t < 8):
        partial[t] = tir.const(0, dtype)
    sync(ib)
    ib.emit(tir.atomic_add(partial[key[at]], own[0]))
    sync(ib)
    with ib.if_scope(t < 8):
        ib.emit(tir.atomic_add(bins[t], partial[t]))
    return function_of(ib, params, name)


@pytest.mark.slow
def test_atomic_add_on_every_dtype_and_scope(runner, rng):
    target, device = runner
    dtypes = ["int32", "uint32", "int64", "uint64", "float32", "float64"]
    dtypes += ["float16", ml_dtypes.bfloat16] * (target == "cuda")
    keys = rng.integers(0, 8, 120).astype("int32")
    cases = {}
    for dtype in map(np.dtype, dtypes):
        # The integers wrap, and the floats stay exact.
        scale = np.iinfo(dtype).max // 5 if dtype.kind in "iu" else 1
        cases[f"add_{dtype}"] = rng.integers(-3, 4, 120).astype(dtype) * dtype.type(scale)
    module = treadle.build([histogram(keys, w, name) for name, w in cases.items()], target)
    if target == "cuda":
        assert "atom" in module.imported_modules[0].get_source("ptx")
    for name, weights in cases.items():
        expected = weights[:8].copy()
        np.add.at(expected, keys, weights + weights)
        *_, bins, before = run_on(device, module[name], keys, weights, weights[:8], weights[::-1])
        np.testing.assert_array_equal(bins, expected)
        np.testing.assert_array_equal(before, weights)


@pytest.mark.parametrize(("target", "dtype"), [("cuda", "int16"), ("opencl", "float16")])
def test_an_atomic_that_the_device_lacks_is_refused(target, dtype):
    ib, _ = launched(threadIdx_x=2)
    params = buffers(total=np.zeros(1, dtype))
    ib.emit(tir.atomic_add(ib.buffer_ptr(params[0])[0], 1))
    with pytest.raises(TargetError, match=f"{line(-1)}.*no atomic_add on {dtype}, which total"):
        treadle.build(function_of(ib, params), target)


def access(ib, kind, place, out):
    if kind == "atomic":
        ib.emit(tir.atomic_add(place[0], 1))
    elif kind == "load":
        out[0] = place[0]
    else:
        place[0] = 5


@pytest.mark.parametrize("between", ["threadIdx_x", "blockIdx_x"])
@pytest.mark.parametrize(
    ("first", "second", "complaint"),
    [
        ("atomic", "load", r"reads total\[0\].*updates it atomically"),
        ("atomic", "store", r"writes total\[0\].*updates it atomically"),
        ("load", "atomic", r"in atomic_add at .* updates total\[0\].*reads it"),
        ("store", "atomic", r"updates total\[0\].*writes it"),
    ],
)
def test_atomics_race_with_plain_accesses(between, first, second, complaint):
    zero = np.zeros(1, "int32")
    ib, who = launched(**{between: 2})
    params = buffers(total=zero, out=zero)
    for number, kind in enumerate((first, second)):
        with ib.if_scope(who.equal(number)):
            access(ib, kind, *map(ib.buffer_ptr, params))
    with pytest.raises(DeviceError, match=f"there is a race.*{complaint}"):
        simulate(ib, params, zero, zero, verify=False)


def test_an_atomic_reads_its_element():
    zero = np.zeros(4, "int32")
    ib, t = launched(threadIdx_x=4)
    total, index = params = buffers(total=zero, index=zero)
    ib.emit(tir.atomic_add(ib.buffer_ptr(total)[ib.buffer_ptr(index)[t]], 1))
    blank = treadle.nd.empty((4,), "int32", treadle.simulator())
    with pytest.raises(DeviceError, match=r"updates total\[0\] .* which nothing wrote"):
        simulate(ib, params, blank, zero)
    with pytest.raises(CheckError, match=r"total\[4\] would be written"):
        simulate(ib, params, zero, zero + 4)


def test_the_other_atomics(rng):
    x = rng.integers(-99, 99, 50).astype("int32")
    start = np.array([0, 0, 0, -1, 0, 0, 0, 7, 7], "int32")
    ib, t = launched(threadIdx_x=50)
    params = buffers(x=x, cells=start, old=x)
    given, cells, old = map(ib.buffer_ptr, params)
    for at, name in enumerate(["Add", "Sub", "Min", "And", "Max", "Or", "Xor"]):
        ib.emit(tir.call_extern("int32", f"atomic{name}", tir.address_of(cells[at]), given[t]))
    ib.emit(tir.call_extern("int32", "atomicCAS", tir.address_of(cells[7]), 7 + t, 100 + t))
    old[t] = tir.call_extern("int32", "atomicExch", tir.address_of(cells[8]), given[t])
    _, got, olds = simulate(ib, params, x, start, poisoned(x))
    bits = [each.reduce(x) for each in (np.bitwise_and, np.bitwise_or, np.bitwise_xor)]
    assert got[:8].tolist() == [x.sum(), -x.sum(), x.min(), bits[0], x.max(), *bits[1:], 100]
    assert sorted([*olds, got[8]]) == sorted([7, *x])


def tabulated(formulas, *arrays):
    """A kernel whose row i is formula i of the arrays, in float64."""
    table = np.full((len(formulas), len(arrays[0])), 91.0)
    params = buffers(**{f"x{at}": each for at, each in enumerate(arrays)}, table=table)
    ib, t = launched(threadIdx_x=len(arrays[0]))
    *inputs, out = map(ib.buffer_ptr, params)
    for row, formula in enumerate(formulas):
        out[row, t] = formula(*(each[t] for each in inputs)).astype("float64")
    return simulate(ib, params, *arrays, table)[-1]


def device_function(dtype, name, count):
    return lambda *operands: tir.call_pure_extern(dtype, name, *operands[:count])


@pytest.mark.parametrize(("dtype", "suffix"), [("float32", "f"), ("float64", "")])
def test_the_simulator_runs_the_math_library(rng, dtype, suffix):
    x, y, z = rng.uniform(0.1, 3, (3, 20)).astype(dtype)
    answers = {
        (f"exp{suffix}", 1): np.exp(x),
        ("log1p", 1): np.log1p(x),
        (f"erfc{suffix}", 1): special.erfc(x),
        (f"lgamma{suffix}", 1): special.gammaln(x),
        (f"rsqrt{suffix}", 1): x**-0.5,
        (f"lround{suffix}", 1): np.floor(x + 0.5),
        (f"atan2{suffix}", 2): np.arctan2(x, y),
        ("max", 2): np.maximum(x, y),
        (f"fma{suffix}", 3): x * y + z,
        (f"__fma{suffix}_rn", 3): x * y + z,
    }
    if suffix:
        answers |= {("__expf", 1): np.exp(x), ("__logf", 1): np.log(x), ("__fdividef", 2): x / y}
        answers |= {("__saturatef", 1): x.clip(0, 1), ("__fsub_rn", 2): x - y}
    table = tabulated([device_function(dtype, *each) for each in answers], x, y, z)
    tolerance = 8 * np.finfo(dtype).eps
    np.testing.assert_allclose(table, list(answers.values()), rtol=tolerance, atol=tolerance)


def test_the_simulator_rounds_functions_of_float16(rng):
    x, y = rng.uniform(0.1, 3, (2, 20)).astype("float16")
    answers = {("hsqrt", 1): np.sqrt(x), ("__hmul", 2): x * y, ("__half2float", 1): x}
    table = tabulated([device_function("float32", *each) for each in answers], x, y)
    np.testing.assert_array_equal(table, list(answers.values()))


def test_the_simulator_runs_the_integer_intrinsics(rng):
    x, y, z = (rng.integers(-(2**31), 2**31, (3, 32)) >> np.arange(32)).astype("int32")
    x[-1] = 0
    words = x.view("uint32").tolist()
    signed, unsigned = (
        (x.view(byte).astype(int) * y.view(byte)).reshape(-1, 4).sum(1) for byte in ("i1", "u1")
    )
    answers = {
        ("__popc", 1): [word.bit_count() for word in words],
        ("__clz", 1): [32 - word.bit_length() for word in words],
        ("__ffs", 1): [(word & -word).bit_length() for word in words],
        ("__brev", 1): np.array([int(f"{word:032b}"[::-1], 2) for word in words]).astype("int32"),
        ("__mulhi", 2): x.astype(int) * y >> 32,
        ("min", 2): np.minimum(x, y),
        ("abs", 1): np.abs(x),
        ("__dp4a", 3): (signed + z).astype("int32"),
    }
    formulas = [device_function("int32", *each) for each in answers]
    formulas.append(lambda *v: tir.call_extern("int32", "__dp4a", *(e.astype("uint32") for e in v)))
    expected = [*answers.values(), (unsigned + z).astype("int32")]
    np.testing.assert_array_equal(tabulated(formulas, x, y, z), expected)


def test_a_callee_writes_through_a_pointer_into_a_spilled_buffer(runner, rng):
    """The scratch is too large to stay private. Its pointer must still name the right element."""
    target, device = runner
    x = rng.uniform(-50, 50, 6).astype("float32")
    ib, t = launched(threadIdx_x=6)
    params = buffers(x=x, whole=x, fraction=x)
    given, whole, fraction = map(ib.buffer_ptr, params)
    scratch = ib.allocate("float32", 20_000, "scratch")
    place = ib.let("place", tir.address_of(scratch[t * 7]))
    fraction[t] = tir.call_extern("float32", "modf" + "f" * (target == "cuda"), given[t], place)
    whole[t] = scratch[t * 7]
    module = treadle.build(function_of(ib, params), target)
    # Each thread's slice is contiguous, as a callee takes it to be.
    assert "threadIdx_x * 20007" in source_of(module)
    got = run_on(device, module, x, poisoned(x), poisoned(x))
    np.testing.assert_array_equal(got[1:], np.modf(x)[::-1])


def test_a_call_in_a_formula_is_protected_by_its_condition(runner, rng):
    target, device = runner
    x = te.placeholder((40,), name="x")

    def formula(i):
        # Repeated, so that a printer would like to compute it ahead of the choice.
        root = tir.call_extern("float32", "sqrt", sum(x[i - 8] * k for k in range(1, 9)))
        safe = te.all(i >= 8, root > 3)
        return te.if_then_else(safe, root + root, tir.call_pure_extern("float32", "fabs", -x[i]))

    y = te.compute((40,), formula, name="y")
    s = te.create_schedule(y.op)
    spread(s[y], y.op.axis[0], 16)
    values = rng.uniform(0, 1, 40).astype("float32")
    root = np.sqrt(36 * np.roll(values, 8))
    expected = np.where((np.arange(40) >= 8) & (root > 3), 2 * root, values)
    got = run_on(device, treadle.build(s, [x, y], target), values, poisoned(values))[1]
    np.testing.assert_allclose(got, expected, rtol=1e-5)


def calling(call, name="x"):
    ib, t = launched(threadIdx_x=4)
    params = buffers(**{name: np.zeros(4, "float32")})
    x = ib.buffer_ptr(params[0])
    x[t] = te.max(call(x[t]), x[t])
    return function_of(ib, params)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cuda", "opencl"])
@pytest.mark.parametrize("name", ["no_such_function", "pow", "max_float32", "main_kernel"])
def test_a_function_that_the_compiler_lacks_is_refused_at_build(target, name):
    """The last two are also what our own helper and kernel would be called."""
    function = calling(lambda x: tir.call_extern("float32", name, *[x] * (2 + (name == "pow"))))
    with pytest.raises(DeviceError, match=f"{line(-1)}: .* no device function {name} "):
        treadle.build(function, target)


def test_building_a_call_needs_no_compiler(monkeypatch):
    def missing():
        raise TargetError("compiling CUDA needs NVRTC")

    monkeypatch.setattr(nvrtc, "_nvrtc", missing)
    module = treadle.build(calling(lambda x: tir.call_extern("float32", "mystery", x)), "cuda")
    with pytest.raises(DeviceError, match=rf"{line(-1)}: the simulator .* mystery\(float32\)"):
        run_on(treadle.simulator(), module, np.zeros(4, "float32"))


def test_a_buffer_does_not_capture_a_callee(gpu):
    target, device = gpu
    function = calling(lambda x: tir.call_extern("float32", "cosh", x), name="cosh")
    values = np.arange(4, dtype="float32")
    (got,) = run_on(device, treadle.build(function, target), values)
    np.testing.assert_allclose(got, np.cosh(values), rtol=1e-5)


@pytest.mark.parametrize("name", ["exp(1) + exp", "a`b", "exp\n", "sizeof", "__asm__", "_Pragma"])
def test_a_callee_must_be_a_plain_name(name):
    with pytest.raises(ExpressionError, match="is not the name of a function"):
        treadle.build(calling(lambda x: tir.call_extern("float32", name, x)), "cuda")


def test_a_string_stays_a_string():
    text = 'a"); `x` // \\ é??/\n'
    function = calling(lambda x: tir.call_extern("int32", "printf", text).astype("float32"))
    ptx = treadle.build(function, "cuda").imported_modules[0].get_source("ptx")
    assert ", ".join(map(str, text.encode())) in ptx


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda x: tir.call_llvm_pure_intrin("float32", "llvm.fabs", x), "llvm.fabs.* only a CPU"),
        (lambda x: tir.call_packed("mine", x).astype("float32"), "mine.* Python function"),
    ],
)
def test_calls_for_the_host_are_refused(call, complaint):
    with pytest.raises(TargetError, match=complaint):
        treadle.build(calling(call), "cuda")
