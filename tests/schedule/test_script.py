"""`s.script()` is Python that makes the same schedule again."""

import copy
import re
from unittest import mock

import numpy as np
import pytest
from fuzz.random_programs.cases import run_case
from fuzz.random_programs.gpu_cases import run_gpu_case
from fuzz.random_programs.scan_cases import run_gpu_scan_case, run_scan_case
from fuzz.random_programs.tile_cases import run_tile_case
from support.common import check, matmul, whole

import treadle
from treadle import intrinsics, te
from treadle.errors import ScheduleError, TreadleWarning


def text_of(s, args):
    try:
        return str(treadle.lower(s, args))
    except ScheduleError as refusal:
        return re.sub(r"\S+:\d+", "", refusal.message)


def replayed(s, args, *others):
    """`others` are the intrinsics and scalars that the script needs, after the results."""
    script = s.script()
    needs = script.splitlines()[0].removeprefix("# Needs: ").split(", ")
    names = dict(zip(needs, [*(op.results[0] for op in s.outputs), *others], strict=True))
    exec(script, names)
    assert names["s"].script() == script
    assert text_of(names["s"], args) == text_of(s, args)
    return names["s"]


def test_a_script_reads_as_it_was_written(rng):
    s, (a, b, c) = matmul(37, 20, 29)
    tile = s.cache_write(c, "local")
    _, column, _, _ = s[c].tile(*c.op.axis, 4, 8)
    s[tile].compute_at(s[c], column)
    panel = s.cache_read(b, "local", [tile])
    s[panel].compute_at(s[tile], s[tile].split(tile.op.reduce_axis[0], nparts=3)[0])
    with pytest.raises(ScheduleError):
        s[c].vectorize(c.op.axis[0])
    assert s.script() == (
        """\
# Needs: c
from treadle import te

s = te.create_schedule(c.op)
_, b, _ = (stage.op.output(0) for stage in s.stages)
c_local = s.cache_write(c, "local")
i, j = s[c].op.axis
i_outer, j_outer, i_inner, j_inner = s[c].tile(i, j, 4, 8)
s[c_local].compute_at(s[c], j_outer)
b_local = s.cache_read(b, "local", [c_local])
(k,) = s[c_local].op.reduce_axis
k_outer, k_inner = s[c_local].split(k, nparts=3)
s[b_local].compute_at(s[c_local], k_outer)
"""
    )
    assert copy.deepcopy(s).script() == s.script()
    x, y = whole(rng, 37, 20), whole(rng, 20, 29)
    check(replayed(s, [a, b, c]), [a, b, c], [x, y], x @ y)


def test_any_name_stays_text():
    names = ["s", "te", "for", "x\nimport os", "", "1", "ﬁ", "fi", "x", "x", "x_2", "_", "é²", "x"]
    tensors = [te.placeholder((8,), name="None")]
    for name in names:
        tensors.append(te.compute((8,), lambda stage: tensors[-1][stage] + 1, name=name))
    s = te.create_schedule(tensors[-1].op)
    for each in tensors[1:]:
        s[each].split(each.op.axis[0], np.int64(3))
    with pytest.warns(TreadleWarning):
        s[each].pragma(s[each].leaf_iter_vars[0], "'\"\n", '"); raise SystemExit  # \\')
    with pytest.warns(TreadleWarning):
        replayed(s, [tensors[0], tensors[-1]])


def test_sizes_scalars_threads_and_several_outputs():
    n, width = te.var("n"), te.var("width")
    x = te.placeholder((n, 64), name="x")
    k = te.reduce_axis((0, 64), name="k")
    both = te.comm_reducer(
        lambda a, b: (a[0] + b[0], a[1] + b[1]), lambda *kinds: [te.const(0, e) for e in kinds]
    )
    first, second = te.compute((n,), lambda i: both((x[i, k], x[i, k] * 2), axis=k), name="pair")
    y = te.compute((n,), lambda i: first[i] - second[i], name="y")
    z = te.compute((n,), lambda i: second[i] * 2, name="z")
    s = te.create_schedule([y.op, z.op])
    lane = te.thread_axis((0, 32), "threadIdx.x", name="lane")
    s.cache_read(second, "global", [y, z])
    parts = s.rfactor(second, s[first].split(k, 32)[1], -1)
    s[first].bind(s[first].op.reduce_axis[0], lane)
    s[parts[1]].compute_at(s[first], s[first].op.reduce_axis[0])
    s[first].set_store_predicate(te.all(lane.var == 0, te.thread_axis("threadIdx.y").var < 1))
    s[y].split(y.op.axis[0], nparts=te.max((n + 3) // 4, 1).astype("int64"))
    s[z].prefetch(x, s[z].split(z.op.axis[0], width * 2)[0], 2)
    replayed(s, [x, y, z, width], width)


def test_a_ready_intrinsic_is_made_again():
    s, (a, b, c) = matmul(24, 9, 32)
    with treadle.target.Target("llvm"):
        intrinsic = intrinsics.fma_tile(4, columns=16)
    s[c].tensorize(s[c].tile(*c.op.axis, 4, 16)[2], intrinsic, tail="pad")
    assert 'intrinsics.fma_tile(rows=4, columns=16, target="llvm")' in s.script()
    replayed(s, [a, b, c])


class Scheduled(BaseException):
    pass


@pytest.mark.slow
@pytest.mark.parametrize(
    "run", [run_case, run_gpu_case, run_tile_case, run_scan_case, run_gpu_scan_case]
)
@pytest.mark.parametrize("seed", range(8))
def test_a_random_schedule_is_made_again(run, seed):
    def replay(s, args, *_, **__):
        given = [each for step in s.graph.history for each in step.arguments]
        own = {id(each): each for each in given if isinstance(each, te.TensorIntrin)}
        known = {each.name: each for each in (*args, *own.values())}
        needs = s.script().splitlines()[0].split(", ")[len(s.outputs) :]
        replayed(s, args, *(known[name] for name in needs))
        raise Scheduled

    with mock.patch.object(treadle, "build", replay), pytest.raises(Scheduled):
        run(seed)
