"""LLVM calls that import nothing from Treadle, so that `trials.py` can run this as a script.

The script reads a processor and a list of jobs, and does each job in a process of its own.
"""

import contextlib
import os
import pickle
import re
import resource
import sys
import tempfile
from collections.abc import Collection, Sequence
from typing import Any

import llvmlite.binding as llvm

_LOCAL = (llvm.Linkage.internal, llvm.Linkage.private)
# Imported code is compiled for the kernel's processor, or else it could not be inlined.
_OWN_PROCESSOR = r'"(target-cpu|target-features|tune-cpu|min-legal-vector-width)"="[^"]*"'


def initialise() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()


def new_machine(name: str, features: str) -> Any:
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=name, features=features, opt=3, reloc="pic", codemodel="small"
    )


def verify_for(machine: Any, module: Any) -> None:
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()


def _pass_builder(machine: Any) -> Any:
    # Level 3 mostly adds copies of loops, which partitioning has made where they pay.
    return llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))


def optimise(machine: Any, module: Any) -> None:
    with _pass_builder(machine) as builder, builder.getModulePassManager() as passes:
        try:
            passes.run(module, builder)
        finally:
            # Closing it is not enough in llvmlite 0.50, where a base class hides this method.
            llvm.newpassmanagers.NewPassManager._dispose(passes)
            passes.detach()


def _system(triple: str) -> tuple[str, str]:
    parts = llvm.get_triple_parts(triple)
    return parts.Arch, parts.OS.replace("macosx", "darwin")


def _load(machine: Any, contents: str | bytes) -> Any:
    module = (llvm.parse_assembly if isinstance(contents, str) else llvm.parse_bitcode)(contents)
    for given, own in zip(_system(module.triple), _system(machine.triple), strict=True):
        if module.triple and given not in (own, "unknown"):
            raise RuntimeError(f"it is for {module.triple}, and this machine is {machine.triple}")
    verify_for(machine, module)
    for each in module.global_variables:
        if each.name == "llvm.global_ctors" and not str(each.global_value_type).startswith("[0 "):
            raise RuntimeError("it has static constructors, which would never be run")
        if re.match(r"@(\"[^\"]*\"|\S+) = (\w+ )*thread_local", str(each)):
            raise RuntimeError(f"its thread-local variable {each.name} cannot be loaded")
    return module


def _for_any_processor(text: str) -> str:
    def neutral(group: re.Match[str]) -> str:
        return re.sub(_OWN_PROCESSOR, '"imported"', group[0])

    text = re.sub(r"(?m)^attributes #.*", neutral, text)
    # What the process defines may lie anywhere in memory.
    return re.sub(r"(?m)^(declare|@\S+ = external) dso_local", r"\1", text)


def _describe(function: Any) -> dict[str, Any]:
    signature = function.global_value_type
    head = re.search(r"(?m)^define [^@]*?\b(\w+cc|cc ?\d+) [^@]*@", str(function))
    return {
        "symbol": function.name,
        "result": str(signature.get_function_return()),
        "parameters": tuple(str(each.type) for each in function.arguments),
        "attributes": tuple(
            frozenset(name.decode().partition("(")[0] for name in each.attributes)
            for each in function.arguments
        ),
        "is_variadic": signature.is_function_vararg,
        "convention": head[1] if head else "",
    }


def _compile(machine: Any, module: Any) -> None:
    machine.emit_object(module.clone())
    optimise(machine, module)
    machine.emit_object(module)


def _join(
    machine: Any, parts: Sequence[str | bytes], wanted: Collection[str], prefix: str
) -> tuple[Any, list[str], dict[str, dict[str, Any]]]:
    """One module, the functions that it had, and the `wanted` ones, which alone stay visible."""
    module = _load(machine, parts[0])
    for part in parts[1:]:
        module.link_in(_load(machine, part))
    offered, kept = [], {}
    for each in [*module.functions, *module.global_variables]:
        name = each.name
        is_borrowed = each.is_declaration or each.linkage is llvm.Linkage.available_externally
        if is_borrowed or name.startswith("llvm."):
            continue
        is_offered = each.is_function and each.linkage not in _LOCAL
        # A definition of `free` or `expf` must not replace the one that generated code calls.
        each.name, each.visibility = prefix + name, "default"
        each.linkage = "external" if is_offered and name in wanted else "internal"
        if is_offered:
            offered.append(name)
            if name in wanted:
                kept[name] = _describe(each)
    return module, offered, kept


def read(machine: Any, parts: Sequence[str | bytes]) -> None:
    """A job that only loads and links."""
    _join(machine, parts, (), "")


def library(machine: Any, parts: Sequence[str | bytes], wanted: list[str], prefix: str) -> Any:
    """A job that gives the text of what `wanted` needs from `parts`, and facts about it."""
    module, offered, kept = _join(machine, parts, wanted, prefix)
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, _pass_builder(machine))
    text = _for_any_processor(str(module))
    module = llvm.parse_assembly(text, llvm.create_context())
    _compile(machine, module)
    needed = [
        each.name
        for each in [*module.functions, *module.global_variables]
        if each.is_declaration
        and each.linkage is llvm.Linkage.external
        and not each.name.startswith("llvm.")
    ]
    return text, offered, kept, needed


def intrinsic(machine: Any, text: str) -> None:
    """A job that compiles a function around one call."""
    _compile(machine, _load(machine, text))


def _attempt(machine: Any, job: str, arguments: Sequence[Any]) -> Any:
    """True and the job's result, or False and what LLVM said."""
    with tempfile.TemporaryFile() as answer, tempfile.TemporaryFile() as log:
        if (child := os.fork()) == 0:
            try:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
                try:
                    outcome = True, globals()[job](machine, *arguments)
                except (RuntimeError, ValueError) as error:
                    outcome = False, str(error)
                answer.write(pickle.dumps(outcome))
                answer.flush()
            finally:
                os._exit(0)
        with contextlib.suppress(ChildProcessError):  # The caller may be ignoring SIGCHLD.
            os.waitpid(child, 0)
        answer.seek(0)
        log.seek(0)
        if data := answer.read():
            return pickle.loads(data)
        return False, log.read().decode(errors="replace") or "LLVM crashed"


def _main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    processor, jobs = pickle.load(sys.stdin.buffer)
    initialise()
    machine = new_machine(*processor)
    pickle.dump([_attempt(machine, job, arguments) for job, *arguments in jobs], sys.stdout.buffer)


if __name__ == "__main__":
    _main()
