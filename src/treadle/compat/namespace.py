"""The table of `tvm` modules, and where the names of each come from.

A source is a module, which gives its `__all__`, or "module:a b=c", which gives `a`, and `c` as `b`.
Later sources win.
"""


def _ours(*sources: str) -> list[str]:
    return [f"treadle.compat.{each}" for each in sources]


_TE = [
    "treadle.te",
    "treadle.tensor.operation:TensorSlice",
    *_ours("scalars", "declaring", "config:decl_tensor_intrin"),
]
_TIR = [
    "treadle.tir",
    *_ours("scalars", "calls", "expression_nodes", "statement_nodes", "stages:IterVar"),
    *_ours("rules:CallEffectKind"),
]
_DEVICES = _ours(
    "devices:cl=opencl context=device cpu cuda device gpu=cuda opencl",
    "devices:ext_dev hexagon metal mtl=metal opengl rocm vpi vulkan webgpu",
)
_REGISTRY = [
    "treadle.runtime.registry:get_global_func register_func remove_global_func",
    *_ours("errors:TVMError"),
]
_BUILD = _ours("building:build lower", "config:BuildConfig build_config current_build_config")
_ARRAYS = ["treadle.nd", *_ours("arrays")]
_MODULES = [
    "treadle.runtime:BenchmarkResult Module load_module load=load_module",
    *_ours("devices:enabled"),
]
_VALUES = _ours("objects:DataType convert const")
_TASKS = [
    "treadle.tune:ApplyConfig ApplyHistoryBest ConfigEntity ConfigSpace DispatchContext",
    "treadle.tune:FallbackContext Task get_config template",
    "treadle.tune.dispatch:clear_fallback_cache",
    "treadle.analysis.flop:compute_flop",
    "treadle.tune.plain:args_to_workload deserialize_args serialize_args",
    *_ours("autotvm:create"),
]
_MEASURING = ["treadle.tune.measure", *_ours("autotvm:LocalBuilder LocalRunner measure_option")]
_PADDING = _ours(
    "topi.convolutions:get_pad_tuple get_pad_tuple1d=get_pad_tuple get_pad_tuple3d=get_pad_tuple"
)
_PAIRED = _ours(
    "topi.convolutions",
    "topi.paired",
    "topi.nn:batch_matmul",
    "topi.layouts:concatenate",
    "topi.reductions:cumprod cumsum",
)

MODULES: dict[str, list[str]] = {
    "tvm": [
        *_TIR,
        *_TE,
        *_DEVICES,
        *_REGISTRY,
        *_BUILD,
        *_VALUES,
        *_ours("objects:const=wrapping_const"),
        *_ours("objects:Range float32 handle int32", "building:IRModule"),
        *_ours("rules:register_intrin_rule"),
        *_ours("about:__file__=LOCATION __path__=FOLDERS __version__=VERSION"),
    ],
    "tvm._ffi": _REGISTRY,
    "tvm._ffi.base": _ours("errors:TVMError", "objects:numeric_types string_types"),
    "tvm._ffi.runtime_ctypes": [*_VALUES, "treadle.runtime:Device TVMContext=Device"],
    "tvm.auto_scheduler": [
        *_ours(*(f"auto_scheduler.{e}" for e in ("workloads", "records", "options", "search"))),
        *_ours("auto_scheduler.records:load_best=load_best_record"),
        *_ours("auto_scheduler.tasks:MeasureInput MeasureResult"),
        "treadle.tune:MeasureErrorNo",
    ],
    "tvm.autotvm": [
        *_TASKS,
        *_MEASURING,
        "treadle.tune:apply_history_best",
        *_ours("autotvm:GLOBAL_SCOPE"),
    ],
    "tvm.autotvm.callback": ["treadle.tune.callback"],
    "tvm.autotvm.env": _ours("autotvm:GLOBAL_SCOPE"),
    "tvm.autotvm.measure": _MEASURING,
    "tvm.autotvm.record": ["treadle.tune.record", "treadle.tune:ApplyHistoryBest"],
    "tvm.autotvm.task": _TASKS,
    "tvm.autotvm.task.space": ["treadle.tune.space"],
    "tvm.autotvm.tophub": _ours("autotvm:context=tophub_context"),
    "tvm.autotvm.tuner": ["treadle.tune.tuner"],
    "tvm.autotvm.utils": _ours("topi.utils:get_const_int get_const_tuple"),
    "tvm.contrib": [],
    "tvm.contrib.cc": ["treadle.runtime.shipping.linker:create_shared"],
    "tvm.contrib.clang": _ours("contrib.clang"),
    "tvm.contrib.dlpack": _ours("contrib.dlpack"),
    "tvm.contrib.nvcc": _ours("contrib.nvcc"),
    "tvm.contrib.pickle_memoize": _ours("contrib.utils:memoize"),
    "tvm.contrib.utils": _ours("contrib.utils"),
    "tvm.driver": _BUILD,
    "tvm.error": _ours("errors"),
    "tvm.ir": [
        "treadle.tir:PrimExpr",
        *_ours("objects:Array Map Range assert_structural_equal structural_equal"),
        *_ours("building:IRModule", "rules:Op register_intrin_lowering register_op_attr"),
    ],
    "tvm.ir.container": _ours("objects:Array Map"),
    "tvm.nd": [*_ARRAYS, *_DEVICES, "treadle.runtime:Device TVMContext=Device"],
    "tvm.runtime": [
        *_MODULES,
        *_DEVICES,
        *_VALUES,
        "treadle.runtime:Device NDArray TVMContext=Device",
        *_ours("objects:PackedFunc"),
    ],
    "tvm.runtime.module": _MODULES,
    "tvm.support": _ours("about:libinfo"),
    "tvm.target": _ours("targets", "rules:register_intrin_rule"),
    "tvm.target.codegen": _ours("about:llvm_version_major"),
    "tvm.te": _TE,
    "tvm.te.schedule": ["treadle.te.schedule", "treadle.tir:Buffer", *_ours("stages")],
    "tvm.te.tensor": [
        "treadle.te:ComputeOp ExternOp Operation PlaceholderOp ScanOp Tensor",
        "treadle.te:BaseComputeOp=ComputeOp",
        "treadle.tensor.operation:TensorSlice",
    ],
    "tvm.testing": _ours("testing.checks", "testing.marks", "testing.parameters"),
    "tvm.testing.autotvm": _ours("testing.tuning"),
    "tvm.testing.plugin": _ours("testing.checks:pytest_plugins=PLUGINS"),
    "tvm.tir": _TIR,
    "tvm.tir.ir_builder": ["treadle.tir.ir_builder:BufferVar=BufferPointer", *_ours("builder")],
    "tvm.topi": _ours("topi.elementwise", "topi.reductions", "topi.layouts", "topi.indexing"),
    "tvm.topi.cuda": _PAIRED,
    "tvm.topi.generic": [],
    "tvm.topi.image": _ours("topi.images"),
    "tvm.topi.nn": [
        *_ours("topi.nn", "topi.convolutions", "topi.windows"),
        *_ours("topi.images:upsampling upsampling3d", "topi.elementwise:add"),
        *_PADDING,
    ],
    "tvm.topi.nn.utils": [*_PADDING, *_ours("topi.utils:get_const_int")],
    "tvm.topi.tag": _ours("topi.tags"),
    "tvm.topi.testing": _ours(
        "topi.references.images",
        "topi.references.layers",
        "topi.references.transforms",
        "topi.schedules",
    ),
    "tvm.topi.utils": _ours("topi.utils"),
    "tvm.topi.x86": _PAIRED,
    "tvm.transform": _ours("config:PassContext"),
}

_OTHER_NAMES = {
    "tvm": "tvm.api",
    "tvm._ffi": "tvm._ffi.function tvm._ffi.registry",
    "tvm.auto_scheduler": "tvm.auto_scheduler.compute_dag tvm.auto_scheduler.cost_model "
    "tvm.auto_scheduler.measure tvm.auto_scheduler.measure_record tvm.auto_scheduler.search_policy "
    "tvm.auto_scheduler.search_task tvm.auto_scheduler.task_scheduler "
    "tvm.auto_scheduler.workload_registry",
    "tvm.autotvm.callback": "tvm.autotvm.tuner.callback",
    "tvm.autotvm.measure": "tvm.autotvm.measure.measure tvm.autotvm.measure.measure_methods",
    "tvm.autotvm.task": "tvm.autotvm.task.dispatcher tvm.autotvm.task.task",
    "tvm.autotvm.tuner": "tvm.autotvm.tuner.ga_tuner tvm.autotvm.tuner.gridsearch_tuner "
    "tvm.autotvm.tuner.index_based_tuner tvm.autotvm.tuner.tuner "
    "tvm.autotvm.tuner.xgboost_cost_model tvm.autotvm.tuner.xgboost_tuner",
    "tvm.autotvm.utils": "tvm.autotvm.util",
    "tvm.contrib.utils": "tvm.contrib.util",
    "tvm.driver": "tvm.build_module tvm.driver.build_module",
    "tvm.ir": "tvm.ir.base tvm.ir.expr tvm.ir.module tvm.ir.op",
    "tvm.ir.container": "tvm.container",
    "tvm.nd": "tvm.ndarray tvm.runtime.ndarray tvm._ffi.ndarray",
    "tvm.runtime.module": "tvm.module",
    "tvm.target": "tvm.target.intrin tvm.target.target",
    "tvm.target.codegen": "tvm.codegen",
    "tvm.te": "tvm.te.operation tvm.te.tag tvm.te.tensor_intrin tvm.tag tvm.tensor_intrin",
    "tvm.te.schedule": "tvm.schedule",
    "tvm.te.tensor": "tvm.tensor",
    "tvm.testing": "tvm.testing.utils",
    "tvm.tir": "tvm.expr tvm.generic tvm.intrin tvm.make tvm.stmt tvm.tir.buffer tvm.tir.expr "
    "tvm.tir.function tvm.tir.generic tvm.tir.op tvm.tir.stmt",
    "tvm.tir.ir_builder": "tvm.ir_builder",
    "tvm.topi": "topi tvm.topi.broadcast tvm.topi.math tvm.topi.reduction tvm.topi.tensor "
    "tvm.topi.transform",
    "tvm.topi.cuda": "tvm.topi.adreno tvm.topi.bifrost tvm.topi.cuda.injective tvm.topi.cuda.nn "
    "tvm.topi.cuda.pooling tvm.topi.cuda.reduction tvm.topi.gpu tvm.topi.hls "
    "tvm.topi.intel_graphics tvm.topi.mali tvm.topi.opengl tvm.topi.rocm",
    "tvm.topi.generic": "tvm.topi.generic.extern tvm.topi.generic.injective tvm.topi.generic.nn",
    "tvm.topi.nn": "tvm.topi.nn.elemwise tvm.topi.nn.pooling",
    "tvm.topi.nn.utils": "tvm.topi.nn.util",
    "tvm.topi.utils": "tvm.topi.util",
    "tvm.topi.x86": "tvm.topi.arm_cpu tvm.topi.hexagon tvm.topi.x86.injective tvm.topi.x86.nn "
    "tvm.topi.x86.pooling tvm.topi.x86.reduction",
    "tvm.transform": "tvm.ir.transform",
}
ALIASES = {alias: name for name, aliases in _OTHER_NAMES.items() for alias in aliases.split()}

# In these, each `schedule_*` is `autoschedule` for this kind of target, or for the enclosing one.
# Scripts list their other members in tables, so any other name is a stand-in.
SCHEDULING = {"tvm.topi.cuda": "cuda", "tvm.topi.generic": None, "tvm.topi.x86": "llvm"}

# Any name can be imported. These are also attributes, as they are in TVM, so that using one gives
# an error that names the missing feature. For any other, `hasattr` is false.
UNSUPPORTED = {
    "tvm": "arith dlight exec hybrid instrument ir_pass meta_schedule micro relax relay rpc script",
    "tvm.auto_scheduler": "ApplyHistoryBest PreloadCustomSketchRule RPCRunner extract_tasks "
    "feature loop_state",
    "tvm.autotvm": "RPCRunner apply_graph_best database feature graph_tuner register_topi_compute "
    "register_topi_schedule",
    "tvm.autotvm.measure": "RPCRunner",
    "tvm.autotvm.task": "extract_from_program",
    "tvm.contrib": "cblas cublas cudnn download graph_executor graph_runtime ndk rocm tedd",
    "tvm.ir": "load_json save_json",
    "tvm.target": "arm_cpu hexagon intel_graphics mali rasp rocm",
    "tvm.te": "create_prim_func hybrid",
    "tvm.te.schedule": "InferBound ScheduleOps",
    "tvm.testing": "CompareBeforeAfter",
    "tvm.tir": "Schedule analysis schedule stmt_functor transform",
    "tvm.topi": "argsort argwhere cpp random scatter scatter_add scatter_elements scatter_nd "
    "searchsorted sort sparse topk unique vision",
    "tvm.topi.nn": "batch_norm batch_to_space_nd binary_dense bitserial_dense conv2d_NCHWc "
    "conv2d_NCHWc_int8 conv2d_winograd_nchw conv2d_winograd_nhwc correlation_nchw "
    "deformable_conv2d_nchw deformable_conv2d_nhwc dense_pack depthwise_conv2d_NCHWc group_norm "
    "instance_norm layer_norm nll_loss rms_norm space_to_batch_nd sparse_dense",
    "tvm.transform": "Sequential module_pass",
}
