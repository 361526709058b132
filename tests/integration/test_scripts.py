"""Scripts in the spelling of each release run unedited, and between them use every name."""

import ast
import platform
import re
import shutil
from pathlib import Path

import pytest
from support.commands import python, treadle_command

SCRIPTS = Path(__file__).parent / "scripts"
needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it names x86 processors")
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="it links a library")

NAMES = {
    "tvm": """
        TVMError build cpu cuda device driver.build get_global_func lower opencl register_func
        runtime.convert runtime.enabled runtime.load_module transform.PassContext
        nd.array nd.empty nd.from_dlpack target.Target target.Target.current target.cuda
        placeholder compute var reduce_axis thread_axis create_schedule scan extern
        decl_tensor_intrin tag_scope sum min max comm_reducer all any if_then_else min_value
        max_value exp log sqrt abs indexdiv indexmod floormod const decl_buffer call_extern
        call_pure_extern call_packed ir_builder.create call_intrin call_pure_intrin expr.Select
        stmt.For make.Store select tensor.Tensor schedule.Schedule convert float32 int32 context gpu
        cl ndarray.empty module.load module.enabled target.create target.current_target
        build_config topi.util.get_const_tuple contrib.util.tempdir
    """,
    "tvm.te": """
        ComputeOp PlaceholderOp Tensor placeholder compute var size_var reduce_axis const all any
        if_then_else floordiv floormod indexdiv indexmod div truncdiv truncmod exp log log2 log10
        sqrt rsqrt tanh sigmoid erf sin cos tan sinh cosh asin acos atan asinh acosh atanh floor
        ceil trunc abs round nearbyint power fmod popcount isnan isinf isfinite sum max min
        min_value max_value create_schedule thread_axis decl_tensor_intrin comm_reducer scan extern
        tag_scope schedule.AutoInlineInjective tensor.ComputeOp
    """,
    "tvm.tir": """
        IntImm Select const decl_buffer stmt_seq call_intrin call_extern call_pure_extern
        call_packed ir_builder.create reinterpret tvm_load_matrix_sync tvm_store_matrix_sync
        tvm_fill_fragment tvm_mma_sync
    """,
    "tvm.contrib": """
        cc.create_shared clang.create_llvm dlpack.to_pytorch_func nvcc.compile_cuda nvcc.have_fp16
        nvcc.have_int8 nvcc.have_tensorcore utils.tempdir
    """,
    "tvm.topi": """
        add multiply sum max broadcast_to reshape concatenate sqrt elemwise_sum nn.pad nn.relu
        nn.softmax nn.dense nn.conv2d nn.conv2d_nchw nn.get_pad_tuple testing.conv2d_nchw_python
        utils.get_const_tuple testing.dispatch testing.get_injective_schedule
        testing.get_reduce_schedule testing.get_conv2d_nchw_implement cuda.conv2d_nchw
    """,
    "tvm.auto_scheduler": """
        register_workload SearchTask TuningOptions RecordToFile load_best_record load_records
        create_task auto_schedule load_best XGBModel RandomModel SketchPolicy PreloadMeasuredStates
        LocalBuilder LocalRunner LocalRPCMeasureContext
    """,
    "topi": "util.get_const_tuple testing.conv2d_nchw_python",
    "tvm.testing": """
        assert_allclose requires_llvm requires_gpu requires_cuda requires_opencl requires_tensorcore
        uses_gpu skip_if_wheel_test device_enabled enabled_targets parametrize_targets parameter
        fixture main check_numerical_grads
    """,
}
MEMBERS = """
    shape dtype op name ndim value_index axis reduce_axis input_tensors body tag attrs num_outputs
    output dom extent value var astype equal stages outputs leaf_iter_vars split tile fuse reorder
    vectorize unroll parallel compute_at compute_inline compute_root cache_read cache_write rfactor
    set_scope storage_align pragma bind set_store_predicate tensorize double_buffer prefetch
    normalize create_group env_threads scan_axis kind max_num_threads thread_warp_size exist sync
    device_type device_id max_threads_per_block warp_size compute_version device numpy asnumpy
    copyfrom copyto to_dlpack __dlpack__ ctx context get_function entry_name type_key get_source
    imported_modules time_evaluator results mean median min max std export_library save
    import_module relpath listdir access_ptr data strides elem_offset vload vstore emit get
    for_range if_scope else_scope while_loop new_scope let likely buffer_ptr allocate scope_attr
"""
KEYWORDS = """
    varargs_names where init factor nparts factor_axis simple_mode binds target_host runtime number
    repeat min_repeat_ms dev ctx strides elem_offset scope data_alignment offset_factor buffer_type
    content_lanes scalar_params default_buffer_params for_type kind axis_separators override
    target_format in_buffers out_buffers include_inputs opt_level config auto_unroll_max_step host
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "era_0_4",
        pytest.param("era_0_6", marks=[needs_x86, needs_compiler]),
        pytest.param("era_0_6_gpu", marks=needs_compiler),
        "expressions",
        pytest.param("schedules", marks=needs_x86),
        "handwritten",
        "gpus",
        "operators",
        "rules",
        "autotuning",
        "auto_scheduling",
        "ready_schedules",
        "gradients",
    ],
)
def test_a_script_runs(name):
    ended = treadle_command("run", "--simulate", SCRIPTS / f"{name}.py", TREADLE_NUM_THREADS="")
    assert ended.returncode == 0, ended.stderr
    assert ended.stderr.count("is the simulator") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "variables", "counts"),
    [
        (["--simulate", "-m", "pytest"], {}, "16 passed, 4 skipped, 1 xfailed"),
        ([], {"TVM_TEST_TARGETS": "llvm"}, "10 passed, 4 skipped, 1 xfailed"),
    ],
)
def test_a_file_of_tests_runs_under_pytest(start, variables, counts, tmp_path):
    for name in ("suite.py", "common.py"):
        shutil.copy(SCRIPTS / name, tmp_path)
    flags = "--strict-markers", "-p", "no:hypothesispytest"
    ended = treadle_command("run", *start, "suite.py", *flags, cwd=tmp_path, **variables)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert re.search(r"=+ (.*) in .*\n$", ended.stdout)[1] == counts


@pytest.mark.slow
def test_a_conftest_can_ask_for_the_fixtures(tmp_path):
    (tmp_path / "conftest.py").write_text(
        "import treadle\ntreadle.compat.install()\npytest_plugins = ['tvm.testing.plugin']\n"
    )
    (tmp_path / "test_it.py").write_text(
        "import tvm\ndef test_it(target, dev):\n    assert (target, dev) == ('llvm', tvm.cpu())\n"
    )
    ended = python(
        "-m", "pytest", "-p", "no:hypothesispytest", cwd=tmp_path, TVM_TEST_TARGETS="llvm"
    )
    assert "1 passed" in ended.stdout, ended.stdout + ended.stderr


def names_in(path):
    """The dotted names that a script uses, in full, its attributes, and its keywords."""
    nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
    imports = (node for node in nodes if isinstance(node, ast.ImportFrom))
    full = {
        each.asname or each.name: f"{n.module}.{each.name}" for n in imports for each in n.names
    }
    found = {f"{node.arg}=" for node in nodes if isinstance(node, ast.keyword)}
    for node in nodes:
        if isinstance(node, ast.Attribute | ast.Name):
            first, dot, rest = ast.unparse(node).partition(".")
            found |= {full.get(first, first) + dot + rest, f".{getattr(node, 'attr', '')}"}
    return found


def test_the_scripts_use_every_name():
    wanted = {f"{module}.{name}" for module, names in NAMES.items() for name in names.split()}
    wanted |= {f".{name}" for name in MEMBERS.split()} | {f"{name}=" for name in KEYWORDS.split()}
    assert not wanted.difference(*map(names_in, SCRIPTS.glob("*.py")))
