"""auto_scheduler as its tutorials use it, in the spellings of 0.7 and of later releases."""

import json
import subprocess
import sys
import warnings

import numpy as np
import tvm
from common import check, whole
from tvm import auto_scheduler, te, topi
from tvm.contrib import utils

from treadle.autoscheduler import plan_count


@auto_scheduler.register_workload
def matmul_add(N, L, M, dtype):
    A, B = te.placeholder((N, L), dtype, "A"), te.placeholder((L, M), dtype, "B")
    C, k = te.placeholder((N, M), dtype, "C"), te.reduce_axis((0, L), name="k")
    attrs = {"layout_free_placeholders": [B]}
    matmul = te.compute((N, M), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), "matmul", "", attrs)
    return [A, B, C, te.compute((N, M), lambda i, j: matmul[i, j] + C[i, j], name="out")]


a, b, c = whole(24, 16), whole(16, 40), whole(24, 40)
task = auto_scheduler.SearchTask(func="matmul_add", args=(24, 16, 40, "float32"), target="llvm")
if len(sys.argv) > 1:  # Another process needs only the log.
    check(tvm.build(*task.apply_best(sys.argv[1]), task.target), [a, b, c], a @ b + c)
    sys.exit()

assert task.workload_key == '["matmul_add", 24, 16, 40, "float32"]'
assert len(str(task.compute_dag).splitlines()) == 5
folder = utils.tempdir()
log, builder = folder.relpath("matmul.json"), auto_scheduler.LocalBuilder(60, n_parallel=1)
runner = auto_scheduler.LocalRunner(timeout=60, min_repeat_ms=0)

# The log starts as one that TVM wrote.
steps = [[], [["SP", 2, 0, 24, [2, 3, 4], 1], ["AN", 2, 0, 3]]]
theirs = {"i": [[task.workload_key, "llvm -keys=cpu", [8, 64, 64, 0, 0, 0, 0, 0], "", 1], steps]}
with open(log, "w") as stream:
    print(json.dumps(theirs | {"r": [[1e-9], 0, 1.2, 1605862000], "v": "v0.6"}), file=stream)
with warnings.catch_warnings(record=True, action="always") as caught:
    check(tvm.build(*task.apply_best(log)), [a, b, c], a @ b + c)
assert "cannot replay" in str(caught[0].message)

record = [auto_scheduler.RecordToFile(log)]
options = auto_scheduler.TuningOptions(2, builder=builder, runner=runner, measure_callbacks=record)
assert task.tune(options) is None
inp, res = auto_scheduler.load_best_record(log, task.workload_key, tvm.target.Target("llvm"))
assert res.costs[0].value > 1e-9 and res.error_no == 0
check(tvm.build(*inp.task.compute_dag.apply_steps_from_state(inp.state)), [a, b, c], a @ b + c)
assert task.print_best(log) == task.compute_dag.print_python_code_from_state(inp.state)
assert auto_scheduler.load_best_record(log, task.workload_key, "cuda") == (None, None)
subprocess.run([sys.executable, __file__, log], check=True, capture_output=True)

# Resuming into another log repeats no trial.
model, more = auto_scheduler.XGBModel(), folder.relpath("more.json")
model.update_from_file(log)
preload = [auto_scheduler.PreloadMeasuredStates(log)]
options.measure_callbacks = [auto_scheduler.RecordToFile(more)]
task.tune(options, auto_scheduler.SketchPolicy(task, model, init_search_callbacks=preload))
plans = [x.state.plan for each in (log, more) for x, _ in auto_scheduler.load_records(each)]
assert sorted(plans[1:]) == list(range(min(4, plan_count(task.compute_dag.tensors, "llvm"))))


def conv2d_layer(channels, stride):
    data, kernel = te.placeholder((1, channels, 5, 5)), te.placeholder((2, channels, 3, 3))
    conv = topi.nn.conv2d_nchw(data, kernel, stride, (1, 1), dilation=1, out_dtype="float32")
    return [data, kernel, topi.nn.relu(conv)]


# 0.7, on a GPU.
auto_scheduler.register_workload("layer", conv2d_layer)
task = auto_scheduler.create_task(conv2d_layer, (3, (1, 1)), tvm.target.Target("cuda"))
context = auto_scheduler.LocalRPCMeasureContext(min_repeat_ms=300)
options = auto_scheduler.TuningOptions(1000, None, 64, 0, builder, context.runner, record)
policy = auto_scheduler.SketchPolicy(task, auto_scheduler.RandomModel(), seed=1)
s, args = auto_scheduler.auto_schedule(task, policy, tuning_options=options)
del context
x, w = whole(1, 3, 5, 5), whole(2, 3, 3, 3)
expected = np.maximum(topi.testing.conv2d_nchw_python(x, w, 1, 1), 0)
check(tvm.build(s, args, "cuda"), [x, w], expected, device=tvm.cuda())
assert auto_scheduler.load_best(log, task.workload_key)[1].error_no == 0
assert "__global__" in task.print_best(log, print_mode="cuda")
