"""Scans and groups, on the CPU and on GPUs."""

import numpy as np
import pytest
from support.common import check, run, whole
from support.gpu import bind, build, call, draw, fetch_together, source_of, spread

import treadle
from treadle import te
from treadle.errors import ArgumentError, ExpressionError, ScheduleError


def running_sum(rows, columns, pick=lambda i: i):
    x, state = (te.placeholder((rows, columns), name=name) for name in ("x", "state"))
    first = te.compute((1, columns), lambda _, i: x[0, i], name="first")
    step = te.compute(x.shape, lambda t, i: state[t - 1, pick(i)] + x[t, i], name="step")
    return x, first, step, te.scan(first, step, state, inputs=[x], name="running")


def test_a_scan_at_symbolic_sizes_with_its_steps_split(rng):
    x, _, step, running = running_sum(te.var("n"), te.var("m"))
    s = te.create_schedule(running.op)
    s[running].unroll(s[running].split(running.op.scan_axis, 3)[1])
    outer, inner = s[step].split(step.op.axis[1], 8)
    s[step].parallel(outer)
    s[step].vectorize(inner)
    kernel = treadle.build(s, [x, running])
    for rows in (0, 1, 11):
        values = whole(rng, rows, 21)
        np.testing.assert_array_equal(run(kernel, [values], values), values.cumsum(0))


def test_a_scan_attached_to_blocks_of_steps_still_starts_at_zero(rng):
    x, first, _, running = running_sum(11, 4)
    out = te.compute((11, 4), lambda t, i: running[t, i] * 2 + first[0, i], name="out")
    s = te.create_schedule(out.op)
    s[running].compute_at(s[out], s[out].split(out.op.axis[0], 4)[0])
    values = whole(rng, 11, 4)
    check(s, [x, out], [values], values.cumsum(0) * 2 + values[0])


def test_two_states_of_different_shapes_with_a_lag_of_two(rng):
    seeds = te.placeholder((2, 3), "int32", "seeds")
    fib, sums = te.placeholder((9, 3), "int32", "fib"), te.placeholder((9,), "int32", "sums")
    following = te.compute((9, 3), lambda t, i: fib[t - 1, i] + fib[t - 2, i], name="following")
    k = te.reduce_axis((0, 3), name="k")
    total = te.compute(
        (9,), lambda t: te.sum(following[t, k], axis=k, init=sums[t - 1]), name="total"
    )
    results = te.scan([seeds, te.compute((2,), lambda t: 0)], [following, total], [fib, sums])
    rows = list(whole(rng, 2, 3, dtype="int32"))
    for _ in range(7):
        rows.append(rows[-1] + rows[-2])
    rows = np.array(rows)
    expected = np.int32([0, 0, *rows[2:].sum(1).cumsum()])
    check(te.create_schedule(results[0].op), [seeds, *results], [rows[:2]], rows, expected)


def recurrent_net(steps, batch, width):
    start, weights = (
        te.placeholder((batch, width), name="start"),
        te.placeholder((width, width), name="weights"),
    )
    state, k = (
        te.placeholder((steps, batch, width), name="state"),
        te.reduce_axis((0, width), name="k"),
    )
    first = te.compute((1, batch, width), lambda _, b, i: start[b, i], name="first")
    mixed = te.compute(
        state.shape,
        lambda t, b, i: te.sum(state[t - 1, b, k] * weights[k, i], axis=k),
        name="mixed",
    )
    step = te.compute(state.shape, lambda t, b, i: te.tanh(mixed[t, b, i]), name="step")
    net = te.scan(first, step, state, name="net")
    return te.create_schedule(net.op), [start, weights, net], (state, first, mixed, step)


def unrolled_net(rng, steps, batch, width):
    rows, weights = [draw(rng, batch, width)], draw(rng, width, width) / 2
    for _ in range(steps - 1):
        rows.append(np.tanh(rows[-1] @ weights))
    return [rows[0], weights], np.array(rows)


@pytest.mark.parametrize("is_attached", [False, True])
def test_a_cell_of_several_stages(rng, is_attached):
    s, args, (_, _, mixed, step) = recurrent_net(6, 3, 10)
    if is_attached:
        s[mixed].compute_at(s[step], s[step].split(step.op.axis[2], 4)[0])
    inputs, expected = unrolled_net(rng, 6, 3, 10)
    np.testing.assert_allclose(run(treadle.build(s, args), inputs, expected), expected, atol=1e-5)


def test_each_step_is_a_launch_without_env_threads(runner, rng):
    x, first, step, running = running_sum(te.var("n"), 21, lambda i: 20 - i)
    s = te.create_schedule(running.op)
    for stage in (first, step):
        spread(s[stage], stage.op.axis[1], 8)
    expected = (values := whole(rng, 5, 21)).copy()
    for t in range(1, 5):
        expected[t] += expected[t - 1, ::-1]
    call(build(runner, s, [x, running]), runner[1], [values], expected)


def test_env_threads_make_one_kernel_with_the_weights_in_registers(runner, rng):
    s, args, (state, first, mixed, step) = recurrent_net(te.var("n"), te.var("batch"), 10)
    threads = [te.thread_axis("blockIdx.x"), te.thread_axis("threadIdx.x")]
    held, previous = s.cache_read(args[1], "local", [mixed]), s.cache_read(state, "shared", [mixed])
    s[args[2]].env_threads(threads)
    for stage in (first, step):
        s[stage].bind(stage.op.axis[1], threads[0])
        s[stage].bind(stage.op.axis[2], threads[1])
    s[held].compute_at(s[args[2]], threads[1])
    s[mixed].compute_at(s[step], step.op.axis[2])
    fetch_together(s[previous], 4)
    assert "weights.local = allocate(float32[10, 1]" in str(treadle.lower(s, args))
    module = build(runner, s, args)
    assert source_of(module).count("// Computes") == 1
    inputs, expected = unrolled_net(rng, 5, 3, 10)
    call(module, runner[1], inputs, expected)


@pytest.mark.parametrize(
    ("columns", "pick", "init_threads"),
    [(24, lambda i: (i + 1) % 24, 8), (24, lambda i: i, 4)],
    ids=["a neighbour's column", "an init that is dealt out otherwise"],
)
def test_reading_another_blocks_state_is_refused(columns, pick, init_threads):
    x, first, step, running = running_sum(5, columns, pick)
    s = te.create_schedule(running.op)
    s[running].env_threads([te.thread_axis("blockIdx.x"), te.thread_axis("threadIdx.x")])
    spread(s[first], first.op.axis[1], init_threads)
    spread(s[step], step.op.axis[1], 8)
    with pytest.raises(ScheduleError, match=r"(?s)running cannot be one kernel.*env_threads"):
        treadle.build(s, [x, running], "cuda")


@pytest.mark.slow
def test_one_kernel_with_a_symbolic_share_for_each_block(gpu, rng):
    x, first, step, running = running_sum(4, te.var("m"))
    s = te.create_schedule(running.op)
    s[running].env_threads(te.thread_axis("blockIdx.x"))
    for stage in (first, step):
        block, rest = s[stage].split(stage.op.axis[1], nparts=3)
        bind(s[stage], (block, "blockIdx.x"), (s[stage].split(rest, 4)[1], "threadIdx.x"))
    values = whole(rng, 4, 29)
    call(build(gpu, s, [x, running]), gpu[1], [values], values.cumsum(0))


@pytest.mark.parametrize(
    ("formula", "complaint"),
    [
        (lambda s, t: s[t] + 1, "reads row t of state"),
        (lambda s, t: s[t - 1] + s[t + 2], r"t \+ 2"),
        (lambda s, t: s[t - 1] + s[t - 2], "t - 2 of state, which does not exist"),
    ],
)
def test_a_step_may_read_only_earlier_rows(formula, complaint):
    state = te.placeholder((9,), name="state")
    middle = te.compute((9,), lambda t: formula(state, t), name="middle")
    with pytest.raises(ExpressionError, match=complaint):
        te.scan(te.compute((1,), lambda _: 0.0), te.compute((9,), lambda t: middle[t] * 2), state)


def test_other_mistakes_with_scans_are_named():
    s, args, (state, first, mixed, step) = recurrent_net(4, 2, 3)
    with pytest.raises(ExpressionError, match=r"start must be float32 of shape \(2, 2, 3\)"):
        te.scan(args[0], step, state)
    with pytest.raises(ScheduleError, match="steps run in order"):
        s[args[2]].parallel(args[2].op.scan_axis)
    with pytest.raises(ScheduleError, match="only to a scan"):
        s[first].env_threads([])
    with pytest.raises(ArgumentError, match="state is the state of net"):
        treadle.lower(s, [*args, state])
    with pytest.raises(ScheduleError, match="mixed depends on the state of net"):
        treadle.lower(s, [*args, mixed])


@pytest.mark.parametrize("include_inputs", [False, True])
def test_a_group_is_attached_as_one(rng, include_inputs):
    x = te.placeholder((7, 9), name="x")
    one = te.compute(x.shape, lambda i, j: x[i, j] + 1, name="one")
    two = te.compute(x.shape, lambda i, j: one[i, 8 - j] * 2, name="two")
    three = te.compute(x.shape, lambda i, j: two[i, j] - 3, name="three")
    y = te.compute(x.shape, lambda i, j: three[i, j] * three[i, 0], name="y")
    s = te.create_schedule(y.op)
    s.create_group(three, one, include_inputs).compute_at(s[y], y.op.axis[0])
    s[two].compute_at(s[three], three.op.axis[1])
    text = str(treadle.lower(s, [x, y]))
    assert "three = allocate(float32[1, 9])" in text and "two = allocate(float32[1, 1])" in text
    assert f"one = allocate(float32[{1 if include_inputs else 7}, 9])" in text
    expected = ((values := whole(rng, 7, 9))[:, ::-1] + 1) * 2 - 3
    check(s, [x, y], [values], expected * expected[:, :1])


def test_a_cache_of_the_state_is_filled_at_each_step_wherever_it_is_attached(rng):
    x, _, step, running = running_sum(9, 3)
    s = te.create_schedule(running.op)
    cache = s.cache_read(running.op.state_placeholder[0], "local", [step])
    s[cache].compute_at(s[running], s[running].split(running.op.scan_axis, 4)[0])
    values = whole(rng, 9, 3)
    check(s, [x, running], [values], values.cumsum(0))


def test_two_updates_in_one_kernel_share_a_stage_of_the_cell(runner, rng):
    x = te.placeholder((5, 3, 11), name="x")
    states = [te.placeholder(x.shape, name=name) for name in ("u", "v")]
    firsts = [te.compute((1, 3, 11), lambda t, b, i: x[t, b, i], name="first") for _ in states]
    both = te.compute(x.shape, lambda t, b, i: states[0][t - 1, b, 10 - i] - states[1][t - 1, b, i])
    steps = [
        te.compute(x.shape, lambda t, b, i, n=n: both[t, b, i] + n * x[t, b, i]) for n in (1, 2)
    ]
    results = te.scan(firsts, steps, states)
    s = te.create_schedule(results[0].op)
    s[results[0]].env_threads([te.thread_axis("blockIdx.x"), te.thread_axis("threadIdx.x")])
    for each in (*firsts, both, *steps):
        block, _ = s[each].split(each.op.axis[1], 2)
        bind(s[each], (block, "blockIdx.x"), (each.op.axis[2], "threadIdx.x"))
    values = whole(rng, 5, 3, 11)
    u, v = values.copy(), values.copy()
    for t in range(1, 5):
        u[t], v[t] = (u[t - 1, :, ::-1] - v[t - 1] + n * values[t] for n in (1, 2))
    call(build(runner, s, [x, *results]), runner[1], [values], u, v)
