"""AutoTVM's templates, in the spelling of 0.19 and of 0.6. There is no `__main__` guard."""

import io
import logging
import platform

import tvm
import tvm.testing.autotvm
from common import check, raises, whole
from tvm import autotvm, te
from tvm.autotvm.task.space import ConfigSpace, SplitEntity
from tvm.autotvm.tuner import XGBTuner

heard = io.StringIO()
logging.getLogger("autotvm").setLevel(logging.DEBUG)
logging.getLogger("autotvm").addHandler(logging.StreamHandler(heard))
folder = tvm.contrib.utils.tempdir()
log = folder.relpath("both.log")


@autotvm.template("old/rows")
def row_sums(n, m):
    A, k = te.placeholder((n, m), name="A"), te.reduce_axis((0, m), name="k")
    B = te.compute((n,), lambda i: te.sum(A[i, k], axis=k), name="B")
    s, cfg = te.create_schedule(B.op), autotvm.get_config()
    assert tvm.target.Target.current().keys == ["cpu"]
    cfg.define_split("tile", cfg.axis(B.op.axis[0]), num_outputs=2)
    if cfg.is_fallback:
        cfg["tile"] = SplitEntity([-1, 3])
    outer, inner = cfg["tile"].apply(s, B, B.op.axis[0])
    s[B].reorder(outer, k, inner)
    return s, [A, B]


@autotvm.template
def doubled(n):
    A = tvm.placeholder((n,), name="A")
    B = tvm.compute((n,), lambda i: A[i] * 2, name="B")
    s, cfg = tvm.create_schedule(B.op), autotvm.get_config()
    cfg.define_knob("threads", [2, 5])
    block, thread = s[B].split(B.op.axis[0], cfg["threads"].val)
    s[B].bind(block, tvm.thread_axis("blockIdx.x"))
    s[B].bind(thread, tvm.thread_axis("threadIdx.x"))
    return s, [A, B]


# A book names its author's processor, which may have what this one lacks.
target = "llvm -mattr=+xop" if platform.machine() == "x86_64" else "llvm"
option = autotvm.measure_option(autotvm.LocalBuilder(600, 1), autotvm.LocalRunner(600, number=2))
task = autotvm.task.create("old/rows", args=(6, 9), target=target)
assert (len(task.config_space), task.flop, task.workload) == (4, 54, ("old/rows", 6, 9))
assert isinstance(task.config_space, ConfigSpace) and "len=4" in str(task.config_space)
tuner = XGBTuner(task, loss_type="rank", plan_size=1)
callbacks = [autotvm.callback.progress_bar(10, prefix="[1/2]"), autotvm.callback.log_to_file(log)]
tuner.tune(n_trial=10, measure_option=option, early_stopping=None, callbacks=callbacks)
assert heard.getvalue().count("GFLOPS") == 4 and not tuner.has_next()

option = autotvm.measure_option(autotvm.LocalBuilder(timeout=600, n_parallel=1), runner="local")
on_gpu = autotvm.task.create(doubled, args=(9,), target="cuda")
autotvm.tuner.GridSearchTuner(on_gpu).tune(2, option, callbacks=callbacks[1:])

assert [result.error_no for _, result in autotvm.record.load_from_file(log)] == [0] * 6
autotvm.record.pick_best(log, folder.relpath("best.log"))
a = whole(6, 9)
with autotvm.apply_history_best(folder.relpath("best.log")) as context:
    assert str(context.query(task.target, task.workload)) == str(tuner.best_config)
    with tvm.target.Target("llvm"):
        check(tvm.build(*row_sums(6, 9)), [a], a.sum(1))
    with tvm.target.create("cuda"):
        check(tvm.build(*doubled(9)), [a[0]], a[0] * 2, device=tvm.gpu())

autotvm.GLOBAL_SCOPE.silent = True
with tvm.target.Target("llvm"):
    assert "range(3)" in str(tvm.lower(*row_sums(7, 2)))

# What was learnt at one size guides the first trials at another.
records = tvm.testing.autotvm.get_sample_records(16)
tuner = XGBTuner(tvm.testing.autotvm.get_sample_task(64)[0])
tuner.load_history(records)
fast, slow = tuner.cost_model.predict([0, 13])
assert fast > slow

with raises(tvm.TVMError, "Dask"):
    autotvm.RPCRunner("key", "host", 9190)
