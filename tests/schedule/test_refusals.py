"""A bad schedule or a bad argument list is refused in the user's names, at the user's line."""

import pickle
from types import SimpleNamespace

import pytest
import scipy.sparse
from support.common import check, line, matmul, sparse_product, whole

import treadle
from treadle import te
from treadle.errors import ArgumentError, ScheduleError, TargetError


@pytest.fixture
def p():
    _, (a, b, c) = matmul(6, 5, 4)
    d = te.compute((6, 4), lambda row, col: c[row, col] + 1, name="d")
    s = te.create_schedule(d.op)
    (i, j), (k,), (row, col) = c.op.axis, c.op.reduce_axis, d.op.axis
    outer, inner = s[c].split(i, 4)
    return SimpleNamespace(**locals(), C=s[c], D=s[d])


REFUSED = [
    (line(), r"i was split into i\.outer and i\.inner at test_ref", lambda p: p.C.split(p.i, 2)),
    (line(), "row is an axis of d", lambda p: p.C.vectorize(p.row)),
    (line(), "3 is not an axis", lambda p: p.C.unroll(3)),
    (line(), "factor for j in c must be at least 1, not 0", lambda p: p.C.split(p.j, 0)),
    (line(), "nparts for j in c must be at least 1", lambda p: p.C.split(p.j, nparts=-2)),
    (line(), "must be an integer, not 2.5", lambda p: p.C.split(p.j, 2.5)),
    (line(), "either factor or nparts", lambda p: p.C.split(p.j, 2, 2)),
    (line(), "changes while the kernel runs", lambda p: p.C.split(p.j, p.k)),
    (line(), "factor for k in c", lambda p: p.C.tile(p.j, p.k, 2, 0)),
    (line(), "j of c twice", lambda p: p.C.tile(p.j, p.j, 2, 2)),
    (line(), "j of c twice", lambda p: p.C.reorder(p.k, p.j, p.j)),
    (line(), r"i\.inner lies between", lambda p: p.C.fuse(p.outer, p.j)),
    (line(), "(?s)k of c cannot run in parallel.*rfactor", lambda p: p.C.parallel(p.k)),
    (line(), "a, which is a placeholder", lambda p: p.s[p.a].compute_inline()),
    (line(), "d cannot be computed inside c", lambda p: p.D.compute_at(p.C, p.j)),
    (line(), "c cannot be computed inside c", lambda p: p.C.compute_at(p.C, p.j)),
    (line(), r"s\[consumer\]", lambda p: p.C.compute_at(p.d, p.row)),
    (line(), "j is an axis of c", lambda p: p.C.compute_at(p.D, p.j)),
    (line(), "unknown memory scope 'fast'", lambda p: p.s.cache_write(p.c, "fast")),
    (line(), "(?s)d does not read it.*by c", lambda p: p.s.cache_read(p.a, "local", [p.c, p.d])),
    (line(), "j of c is spatial", lambda p: p.s.rfactor(p.c, p.j)),
    (line(), "factor_axis for c", lambda p: p.s.rfactor(p.c, p.k, 3)),
    (line(), "needs a dimension of c", lambda p: p.C.storage_align(p.k, 2, 1)),
    (line(), "x .* is not part of this schedule", lambda p: p.s[te.placeholder(1, name="x")]),
]


@pytest.mark.slow
@pytest.mark.parametrize(("where", "message", "call"), REFUSED, ids=[r[1] for r in REFUSED])
def test_a_refused_primitive_changes_nothing(p, where, message, call):
    before = treadle.lower(p.s), [stage.leaf_iter_vars for stage in p.s.stages]
    with pytest.raises(ScheduleError, match=message) as caught:
        call(p)
    assert str(caught.value).startswith(where + ":")
    assert str(treadle.lower(p.s)) == str(before[0])
    assert [stage.leaf_iter_vars for stage in p.s.stages] == before[1]
    treadle.build(before[0])  # It would warn if the refusal counted as a change.


def test_a_tile_that_cannot_be_ordered_is_undone():
    s, args = sparse_product(scipy.sparse.eye(5, format="csr"), 4)
    stage, op = s[args[-1]], args[-1].op
    with pytest.raises(ScheduleError, match=r"k\.outer cannot move outside row\.inner"):
        stage.tile(op.axis[0], op.reduce_axis[0], 2, 2)
    assert stage.leaf_iter_vars == op.axis + op.reduce_axis


def test_an_axis_that_cache_write_moved_says_where(p):
    p.s.cache_write(p.c, "local")
    with pytest.raises(ScheduleError, match=f"k was moved to c.local by cache_write at {line(-1)}"):
        p.C.split(p.k, 2)


def test_an_attachment_that_a_later_call_spoils_shows_both_lines(p):
    outer, _ = p.D.split(p.row, 2)
    p.C.compute_at(p.D, outer)
    p.s.cache_write(p.d, "local")
    with pytest.raises(ScheduleError, match=f"{line(-2)}: c cannot .* at {line(-1)}"):
        treadle.lower(p.s)


def test_a_missing_placeholder_is_named(p):
    with pytest.raises(ArgumentError, match=f"{line(1)}: c reads the placeholder b"):
        treadle.build(p.s, [p.a, p.d])


def test_bad_argument_lists(p):
    for args, message in [
        ([p.a, p.b, p.d, p.a], "a is among the arguments twice"),
        ([p.a, p.b, p.d, p.d + 1], "does not compute the argument T_add"),
        ([p.a, p.b, 3], "must be a tensor or a te.var"),
        (p.d, "must be a list"),
        (None, "needs its arguments"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            treadle.build(p.s, args)


def test_a_size_that_no_argument_gives_is_named():
    n = te.var("length")
    data = te.placeholder((n + 1,), name="data")
    out = data * 2
    s = te.create_schedule(out.op)
    assert "length + 1" in str(treadle.lower(s, [data, out]))
    with pytest.raises(ArgumentError, match="add length to the list"):
        treadle.build(s, [data, out])


def test_an_axis_that_nothing_reduces_is_named():
    data, k = te.placeholder((4, 4), name="data"), te.reduce_axis((0, 4), name="k")
    out = te.compute((4,), lambda i: data[i, k], name="out")
    with pytest.raises(treadle.TreadleError, match=f"{line(-1)}: out uses the axis k"):
        treadle.lower(te.create_schedule(out.op), [data, out])


def test_a_result_left_out_of_the_arguments_draws_a_warning(p):
    with pytest.warns(treadle.TreadleWarning, match="result d .* argument stand_in") as seen:
        treadle.build(p.s, [p.a, p.b, te.placeholder((6, 4), name="stand_in")])
    assert seen[0].filename == __file__


def test_a_lowered_function_is_a_snapshot(p, rng):
    lowered = treadle.lower(p.s, [p.a, p.b, p.d])
    p.D.parallel(p.row)
    assert "parallel" not in str(lowered)
    x, y = whole(rng, 6, 5), whole(rng, 5, 4)
    with pytest.warns(treadle.TreadleWarning, match=f"parallel on d at {line(-3)}.*{line(-4)}"):
        check(lowered, None, [x, y], x @ y + 1)


@pytest.mark.parametrize(
    "target", ["vax", "llvm -mcpu=abacus", "llvm -mattr=+magic", "llvm -mtriple=mips-linux", 3]
)
def test_unknown_targets(p, target):
    with pytest.raises(TargetError):
        treadle.build(p.s, [p.a, p.b, p.d], target)


def test_an_error_survives_pickling(p):
    with pytest.raises(ScheduleError) as caught:
        p.C.parallel(p.k)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
