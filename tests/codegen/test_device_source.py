"""The CUDA and OpenCL text: how it reads, that it compiles, and what it does when it runs."""

import functools
import operator
import random
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from support.common import matmul, poisoned, whole
from support.device_kernels import (
    BLOCK,
    RUNNERS,
    Program,
    X,
    Y,
    backend_named,
    buffer,
    index,
    kernel,
    load,
    source_of,
    store,
)
from support.devices import OPENCL
from support.host_cuda import HOST, compile_together, run_on_host
from support.values import FLOATS, INTEGERS, edge_values

import treadle
from treadle import te, tir
from treadle.codegen import nvrtc
from treadle.codegen.c.source import device_code
from treadle.errors import DeviceError, TargetError
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import ONE, Ramp, Select, Shuffle, Var
from treadle.ir.memory import LOCAL, SHARED
from treadle.ir.stmt import Barrier, Block, For, If, Let, LoopKind, block
from treadle.target import Target

DTYPES = ["bool", *INTEGERS, *FLOATS]
N = te.var("n")
KERNELS = {}


def sample(build):
    """Adds a kernel to those that are compiled together. It takes the function's name."""
    KERNELS[build.__name__] = functools.partial(build, name=build.__name__)
    return build


def all_kernels(target_kind):
    names = [name for name in KERNELS if target_kind == "cuda" or "shuffle" not in name]
    return [KERNELS[name]() for name in names]


@pytest.fixture(scope="module", params=RUNNERS)
def program(request):
    backend = backend_named(request.param)
    return Program(all_kernels(backend.target_kind), backend)


with_shuffles = pytest.mark.parametrize(
    "program", [each for each in RUNNERS if each is not OPENCL], indirect=True
)


def check(run, inputs, *expected, scalars=()):
    results = [poisoned(each) for each in expected]
    run(*inputs, *results, *scalars)
    for got, want in zip(results, expected, strict=True):
        assert got.tobytes() == want.tobytes(), (got, want)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_nvrtc_takes_every_sample(arch):
    binary = nvrtc.compile_cuda(source_of(*all_kernels("cuda")), arch)
    assert binary.ptx.count(".entry") == len(KERNELS) and f".target {arch}" in binary.ptx
    assert binary.cubin.startswith(b"\x7fELF")


# How it reads


def test_a_kernel_reads_as_a_person_would_write_it():
    a, out, staged = buffer("a", N), buffer("b.out", N), buffer("staged", 32, scope=SHARED)
    k, i = Var("k.inner", INDEX), BLOCK * 32 + X
    add = store(out, i, load(out, i) - (load(staged, (X + k) % 32) - 0.1) * 2.0)
    made = kernel(
        [a, out],
        store(staged, X, Select(i < N, load(a, i), 0.0)),
        Barrier(),
        If(i < N, If(X > 0, For(k, index(4), add, LoopKind.UNROLLED))),
        blocks=(index(N) + 31) // 32,
        threads=32,
        scalars=[N],
        shared=[staged],
        name="blur_kernel",
    )
    assert source_of(made).splitlines() == [
        "// Computes b_out.",
        'extern "C" __global__ void __launch_bounds__(32, 1) blur_kernel(',
        "    const float* __restrict__ a,",
        "    float* b_out,",
        "    int n) {",
        "  const int block = blockIdx.x;",
        "  const int x = threadIdx.x;",
        "  __shared__ __align__(16) float staged[32];",
        "  staged[x] = block * 32 + x < n ? a[block * 32 + x] : 0.0f;",
        "  __syncthreads();",
        "  if (block * 32 + x < n && x > 0) {",
        "    #pragma unroll",
        "    for (int k_inner = 0; k_inner < 4; ++k_inner) {",
        "      b_out[block * 32 + x] = b_out[block * 32 + x] - "
        "(staged[(x + k_inner) % 32] - 0.1f) * 2.0f;",
        "    }",
        "  }",
        "}",
    ]


# Names

AWKWARD_NAMES = [
    *("kernel", "class", "global", "local", "half", "float4", "uint", "typeof", "and", "defined"),
    *("exp", "expf", "min", "barrier", "threadIdx", "get_local_id", "main", "max_float32", "x"),
    *("NAN", "M_PI", "INT_MAX", "CLK_LOCAL_MEM_FENCE", "linux", "errno", "cl_khr_fp64", "NULL"),
    *("__x", "_Bool", "__shared__", "__LINE__", "shared_memory", "image2d_t", "class_1"),
    *("atom_add", "atomic_add", "sampler_t", "L_tmpnam", "cudaHostAllocDefault", "true"),
    *("two words", 'say "x"', "a\nb", "*/", "//", "\\", "`", "$T", "\0", "\ud800", "??/", "#if"),
    *("größe", "αβ", "матрица", "矩阵", "🙂", "", "", "9", "same", "same", "long" * 5000),
]


def naming(names, name):
    """Each name serves as a variable, a private buffer and a loop, around calls and a barrier."""
    given, out = buffer(names[0], 1), buffer(names[1], 1)
    total = load(given, 0)
    variables = [Var(each, "float32") for each in names]
    for var in variables:
        total = total + var
    body = block([Barrier(), store(out, X, te.max(total * te.exp(total * 0.0), -np.inf))])
    for var in variables:
        private, step = buffer(var.name, 1, scope=LOCAL), Var(var.name, INDEX)
        fill = For(step, ONE, store(private, step, load(given, te.min(step, X))))
        body = Block((fill, Let(var, load(private, 0), body)), (private,))
    return kernel([given, out], body, name=name, stage="*/ \\\n#error")


@sample
def awkward_names(name):
    return naming(AWKWARD_NAMES, name)


@sample
def name_that_other_kernels_need(name):
    out = buffer("CLK_GLOBAL_MEM_FENCE", 1)
    return kernel([out], store(out, 0, tir.const(1.0)), name=name)


def test_any_name_is_safe(program):
    check(program["name_that_other_kernels_need"], [], np.float32([1]))
    check(program["awkward_names"], [np.float32([2])], np.float32([2 * len(AWKWARD_NAMES) + 2]))


def test_names_stay_close_to_the_users():
    source = source_of(awkward_names("main_kernel"))
    declared = set(re.findall(r"float (\w+)\[1\];", source))
    assert {"two_words", "NAN", "alphabeta", "global", "exp", "u77e9u9635"} <= declared
    assert source.isascii() and "__shared__" not in source
    assert max(map(len, declared)) < 60


def test_every_macro_of_cudas_headers_is_safe_as_a_name():
    folder = Path(nvrtc._header_directories()[0])
    headers = [
        *folder.glob("cuda_[bf][fp]16.h*"),
        *folder.glob("vector_*"),
        *folder.glob("crt/host*"),
    ]
    words = {w for each in headers for w in re.findall(r"#\s*define (\w+)", each.read_text())}
    assert len(words) > 50
    halves = buffer("a", 1, "float16"), buffer("b", 1, "bfloat16")
    scalars = [Var(word, "int8") for word in sorted(words)]
    assert ".entry" in nvrtc.compile_cuda(source_of(kernel(halves, scalars=scalars)), "sm_80").ptx


@pytest.mark.parametrize("target", ["cuda", "opencl"])
def test_kernel_symbols_are_distinct_and_keep_their_form(target):
    names = [
        "add_kernel",
        "add_kernel",
        "add_kernel_1",
        "add_kernel_unaligned",
        "2 b\n_kernel",
        "_kernel",
        "exp",
    ]
    names += ["enqueue_kernel", "x" * 999 + "_kernel_7"]
    out = buffer("out", 1, "int64")
    kernels = [kernel([out], store(out, 0, tir.const(1, "int64")), name=each) for each in names]
    code = device_code(kernels, Target(target))
    assert code.symbols[0] == "add_kernel" and len(set(code.symbols)) == len(names)
    assert all(
        re.fullmatch(r"[a-z]\w{,50}_kernel(_\d+)*(_unaligned)?", each) for each in code.symbols
    )
    if target == "cuda":
        ptx = nvrtc.compile_cuda(code.source, "sm_80").ptx
        assert tuple(re.findall(r"\.entry (\w+)", ptx)) == code.symbols
    else:
        assert len(backend_named("opencl").load(code)) == len(names)


# Indices

_BINARY = {
    operator.add: operator.add,
    operator.sub: operator.sub,
    operator.mul: operator.mul,
    operator.xor: operator.xor,
    operator.and_: operator.and_,
    te.min: min,
    te.max: max,
    operator.floordiv: lambda a, b: a // b if b else 0,
    operator.mod: lambda a, b: a % b if b else 0,
    te.truncmod: lambda a, b: abs(a) % abs(b) * (1 if a > 0 else -1) if b else 0,
    lambda a, b: Select(a < b, a + 1, b): lambda a, b: a + 1 if a < b else b,
}
_SIZES = [0, 1, -1, -7, 46341, 2**31 - 1, -(2**31)]
_POINTS = [(x, n) for n in _SIZES for x in range(8)]


def random_index(draw, depth):
    """An expression of X and N, and its values at `_POINTS` in Python's integers."""
    if depth == 0:
        constant = draw.choice([1, 2, 3, 8, -1, -5, 46341, 2**29, 2**31 - 1, -(2**31), 2**31])
        leaves = [(X, [x for x, _ in _POINTS]), (index(N), [n for _, n in _POINTS])]
        return draw.choice([*leaves, (index(constant), [constant] * len(_POINTS))])
    while True:
        (a, left), (b, right) = (random_index(draw, draw.randrange(depth)) for _ in range(2))
        build, evaluate = draw.choice(list(_BINARY.items()))
        values = list(map(evaluate, left, right))
        if max(map(abs, values)) < 2**63 - 1:
            return build(a, b), values


@functools.cache
def random_indices(count=50, seed=7):
    draw = random.Random(seed)
    return [random_index(draw, 4) for _ in range(count)]


@sample
def indices(name, drawn=None):
    drawn = drawn or random_indices()
    out, stores = buffer("out", 8 * len(drawn), "int64"), []
    for row, (expr, _) in enumerate(drawn):
        kept = Var("kept", INDEX)
        stores.append(Let(kept, expr, store(out, X + 8 * row, kept.astype("int64"))))
    # Each side of a guard has facts of its own.
    body = If(index(N) > 0, block(stores), block(stores))
    return kernel([out], body, threads=8, scalars=[N], name=name)


@pytest.mark.slow
def test_index_arithmetic_is_exact_at_any_width(program):
    expected = np.array([values for _, values in random_indices()]).reshape(-1, len(_SIZES), 8)
    for at, n in enumerate(_SIZES):
        check(program["indices"], [], expected[:, at].ravel(), scalars=[n])


def copy_of_rows(rows, columns):
    a, out = (buffer(name, index(rows) * columns) for name in ("a", "out"))
    k, scalars = Var("k", INDEX), [each for each in (rows, columns) if isinstance(each, Var)]
    at = BLOCK * columns + k
    loop = For(k, index(columns), store(out, at, load(a, at) + load(a, k // 3 % 5)))
    return source_of(kernel([a, out], loop, blocks=rows, scalars=scalars))


def test_offsets_have_64_bits_only_where_32_may_not_do():
    assert "long" not in copy_of_rows(2**16, 2**15)
    assert "a[(long long)block * n + k]" in copy_of_rows(2**16, N)
    beyond = copy_of_rows(2**16 + 1, 2**15)
    assert "a[block * 32768LL + k]" in beyond
    assert "for (int k" in beyond and "a[k / 3 % 5]" in beyond
    assert "for (long long k" in copy_of_rows(1, 2**31)


@sample
def loops(name):
    counts, k = buffer("counts", 3, "int32"), Var("k", INDEX)
    count_down = store(counts, X, load(counts, X) - 2)
    return kernel(
        [counts],
        For(k, index(load(counts, X)), count_down, LoopKind.UNROLLED),
        threads=3,
        name=name,
    )


def test_a_loop_reads_its_extent_once(program):
    counts = np.int32([9, 0, -4])
    program["loops"](counts)
    assert counts.tolist() == [-9, 0, -4]


@sample
def stale_guard(name):
    a = buffer("a", 1, "int32")
    third = store(a, 0, (index(load(a, 0)) // 3).astype("int32"))
    body = block([store(a, 0, -load(a, 0)), third])
    return kernel([a], If(index(load(a, 0)) > 0, body), name=name)


def test_a_guard_says_nothing_of_what_its_body_overwrites(program):
    a = np.int32([7])
    program["stale_guard"](a)
    assert a[0] == -7 // 3


@sample
def scalars(name):
    outputs = [buffer("out", 1, dtype) for dtype in [*DTYPES, "int64"]]
    given = [Var("given", dtype) for dtype in [*DTYPES, INDEX]]
    stores = [store(out, 0, v.astype(out.dtype)) for out, v in zip(outputs, given, strict=True)]
    return kernel(outputs, *stores, scalars=given, name=name)


def test_a_scalar_of_any_dtype_is_passed(program):
    values = [edge_values(dtype)[1:2] for dtype in DTYPES] + [np.int64([-(2**40)])]
    check(program["scalars"], [], *values, scalars=[each[0] for each in values])


# Shared and deep expressions


def smoothed(read, steps, size):
    """A chain of padded stencils at X. As a tree it has 3**steps loads, most of them outside."""

    @functools.cache
    def at(step, shift):
        if step == 0:
            return read(X + shift)
        sides = [
            Select((X + near >= 0) & (X + near < size), at(step - 1, near), 0)
            for near in (shift - 1, shift + 1)
        ]
        return sides[0] + at(step - 1, shift) + sides[1]

    return at(steps, 0)


@sample
def stencils(name):
    a, order, out = (buffer(each, N, "int32") for each in ("a", "order", "out"))
    value = smoothed(lambda i: load(a, index(load(order, i, True)), True), 10, N)
    return kernel([a, order, out], store(out, X, value), threads=N, scalars=[N], name=name)


def test_shared_parts_are_printed_once_and_their_loads_stay_inside(program, rng):
    assert len(source_of(stencils("main_kernel"))) < 30_000
    values, order = whole(rng, 9, dtype="int32"), rng.permutation(9).astype("int32")
    expected = values[order]
    for _ in range(10):
        expected = np.convolve(expected, np.int32([1, 1, 1]), "same")
    check(program["stencils"], [values, order], expected, scalars=[9])


def nested(x):
    for step in range(300):
        x = (step - x) ^ 5
    return x


@sample
def deep(name):
    rows, a, out = (
        buffer("rows", 3, "int64"),
        buffer("a", 4 * index(N), "int32"),
        buffer("out", 3, "int32"),
    )
    row = index(load(rows, X))
    value = Select((row >= 0) & (row < 4), nested(load(a, row * N + 1, True)), -1)
    return kernel([rows, a, out], store(out, X, value), threads=3, scalars=[N], name=name)


def test_a_deep_arm_that_is_not_chosen_may_have_any_index(program, rng):
    rows, a = np.int64([2, 2**63 - 1, -9]), whole(rng, 4, 3, dtype="int32")
    check(program["deep"], [rows, a], np.int32([nested(a[2, 1]), -1, -1]), scalars=[3])


# Memory and threads

_VECTORS = [("float32", 4), ("float32", 2), ("float64", 2), ("int32", 4), ("uint32", 2)]
_VECTORS += [("float16", 8), ("bfloat16", 2), ("int8", 16), ("bool", 4), ("int64", 2)]


@sample
def vectors(name):
    """From global memory to shared, to private in the opposite thread, and out again."""
    inputs, outputs, shared, steps = [], [], [], []
    for dtype, lanes in _VECTORS:
        inputs.append(buffer("a", 4 * lanes, dtype))
        outputs.append(buffer("out", 4 * lanes, dtype))
        shared.append(buffer("staged", 4 * lanes, dtype, SHARED))
        private = buffer("mine", lanes, dtype, LOCAL)
        here, there, first = (Ramp(at * lanes, ONE, lanes) for at in (X, 3 - X, index(0)))
        steps += [store(shared[-1], here, load(inputs[-1], here)), Barrier()]
        fetch = store(private, first, load(shared[-1], there))
        steps.append(Block((fetch, store(outputs[-1], here, load(private, first))), (private,)))
    return kernel(inputs + outputs, *steps, threads=4, shared=shared, name=name)


def test_vector_copies(program, rng):
    arrays = [whole(rng, 4, lanes, dtype=dtype) for dtype, lanes in _VECTORS]
    check(program["vectors"], arrays, *(each[::-1].copy() for each in arrays))


def test_a_vector_copy_is_one_access_and_private_buffers_are_registers():
    binary = nvrtc.compile_cuda(source_of(vectors("main_kernel")), "sm_80")
    for access in ("ld.global", "st.shared", "ld.shared", "st.global"):
        shapes = re.findall(rf"{access}(?:\.nc)?(?:\.v(\d))?\.[bfsu](\d+)", binary.ptx)
        sizes = [int(lanes or 1) * int(bits) // 8 for lanes, bits in shapes]
        assert sizes == [np.dtype(dtype).itemsize * lanes for dtype, lanes in _VECTORS]
    assert "0 bytes stack frame, 0 bytes spill stores" in binary.log
    assert re.search(r"Used \d+ registers", binary.log)


@sample
def dynamic_shared(name):
    a, out = buffer("a", N, "int8"), buffer("out", N, "float64")
    narrow, wide = buffer("narrow", N, "int8", SHARED), buffer("wide", N, "float64", SHARED)
    offset = (index(N) + 15) // 16 * 16
    return kernel(
        [a, out],
        store(narrow, X, load(a, X)),
        store(wide, X, load(a, X).astype("float64") * 0.5),
        Barrier(),
        store(out, X, load(narrow, N - 1 - X) + load(wide, (X + 1) % N)),
        threads=N,
        scalars=[N],
        shared=[narrow, wide],
        dynamic_offsets=(index(0), offset),
        shared_bytes=offset + index(N) * 8,
        name=name,
    )


@pytest.mark.parametrize("n", [1, 37])
def test_shared_memory_of_a_symbolic_size(program, rng, n):
    a = whole(rng, n, dtype="int8")
    check(program["dynamic_shared"], [a], a[::-1] + np.roll(a, -1) * 0.5, scalars=[n])


def exchange(name, dtypes, width, height):
    """Each thread takes the value of the first thread of its warp, or of the one before it."""
    me, scalars = Y * width + X, [width] if isinstance(width, Var) else []
    inputs, outputs = ([buffer(n, index(width) * height, t) for t in dtypes] for n in ("a", "out"))
    steps = []
    for a, out in zip(inputs, outputs, strict=True):
        got = Var("got", a.dtype)
        steps.append(Let(got, Shuffle(load(a, me), te.max(me % 32 - 1, 0)), store(out, me, got)))
    return kernel(inputs + outputs, *steps, threads=(width, height), scalars=scalars, name=name)


_BLOCKS = {"whole": (16, 4), "short": (5, 2), "partial": (13, 3), "symbolic": (N, 3)}
for _name, _block in _BLOCKS.items():
    KERNELS[f"shuffle_{_name}"] = functools.partial(
        exchange, f"shuffle_{_name}", DTYPES if _name == "partial" else ["int32"], *_block
    )


@with_shuffles
@pytest.mark.parametrize("name", _BLOCKS)
def test_shuffles_name_the_lanes_that_exist(program, rng, name):
    (width, height), dtypes = _BLOCKS[name], DTYPES if name == "partial" else ["int32"]
    scalars = [23] if name == "symbolic" else []
    threads = np.arange((23 if scalars else width) * height)
    arrays = [rng.choice(edge_values(dtype), len(threads)) for dtype in dtypes]
    sent = threads - (threads % 32 > 0)
    check(program[f"shuffle_{name}"], arrays, *(each[sent] for each in arrays), scalars=scalars)


# The harness


def faulty_kernels():
    a, shared, private = buffer("a", 8), buffer("s", 8, scope=SHARED), buffer("p", 8, scope=LOCAL)
    one, far, got = tir.const(1.0), X + N, Var("got", "float32")
    bodies = {
        "heap-buffer-overflow": store(a, far, one),
        "index 8 out of bounds": store(shared, far, one),
        "stack-buffer-overflow|insufficient space|misaligned": Block(
            (
                Barrier(),
                store(private, Ramp(index(N) * 4 + 4, ONE, 4), load(a, Ramp(X * 0, ONE, 4))),
            ),
            (private,),
        ),
        "misaligned": store(a, Ramp(index(N), ONE, 4), load(a, Ramp(index(4), ONE, 4))),
        "only some threads": If(X < N, Barrier()),
        "lane that does not exist": Let(got, Shuffle(one, far), store(a, X, got)),
    }
    return [
        kernel([a], body, threads=8, scalars=[N], shared=[shared], name=report)
        for report, body in bodies.items()
    ]


@pytest.mark.slow
@pytest.mark.parametrize("report", [each.name for each in faulty_kernels()])
def test_the_harness_catches_a_fault(report):
    with pytest.raises(DeviceError, match=report):
        Program(faulty_kernels(), HOST)[report](np.zeros(8, "float32"), 1)


def spread(stage, threads):
    outer, inner = stage.split(stage.fuse(*stage.op.axis), threads)
    stage.bind(outer, te.thread_axis("blockIdx.x"))
    stage.bind(inner, te.thread_axis("threadIdx.x"))


@pytest.mark.slow
def test_built_modules_run_on_the_host(rng):
    s, args = matmul(N, 5, te.var("m"))
    spread(s[args[-1]], 24)
    product = treadle.build(s, args, "cuda")

    x, scale = te.placeholder((N, 45), name="x"), te.var("scale", "float32")
    k = te.reduce_axis((0, 45), name="k")
    total = te.compute((N,), lambda i: te.sum(x[i, k], axis=k), name="total")
    rest = te.compute(x.shape, lambda i, j: total[i] - x[i, j] * scale, name="rest")
    s = te.create_schedule(rest.op)
    s[total].bind(total.op.axis[0], te.thread_axis("blockIdx.x"))
    s[total].bind(k, te.thread_axis("threadIdx.x"))
    spread(s[rest], 32)
    two_kernels = treadle.build(s, [x, rest, scale], "cuda")

    compile_together(product, two_kernels)
    a, b, c = whole(rng, 7, 5), whole(rng, 5, 11), whole(rng, 3, 45)
    check(functools.partial(run_on_host, product), [a, b], a @ b)
    check(
        functools.partial(run_on_host, two_kernels), [c], c.sum(1)[:, None] - c * 2, scalars=[2.0]
    )


# NVRTC


@pytest.mark.parametrize("arch", ["sm_35", "sm_80a", "compute_80", "--help"])
def test_an_architecture_that_nvrtc_lacks_is_named(arch):
    with pytest.raises(TargetError, match=rf"(?s)cannot compile for {arch}.*sm_90"):
        nvrtc.compile_cuda("", arch)


def test_nvrtcs_complaint_is_passed_on():
    with pytest.raises(DeviceError, match=r"kernels.cu\(2\).*mystery"):
        nvrtc.compile_cuda("__global__ void k() {\n mystery(); }", "sm_80")


def test_a_source_is_compiled_once():
    source = source_of(loops("main_kernel"))
    assert nvrtc.compile_cuda(source, "sm_80") is nvrtc.compile_cuda(source, "sm_80")


def test_a_missing_extra_gives_the_pip_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(nvrtc, "_nvrtc", nvrtc._nvrtc.__wrapped__)
    with pytest.raises(TargetError, match=r'pip install "\.\[cuda\]"'):
        nvrtc.compile_cuda("// Not compiled before.", "sm_80")
