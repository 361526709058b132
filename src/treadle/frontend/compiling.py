"""The calls of a `jit` function that torch.compile traces.

Dynamo follows `call`, which parts the tensors and numbers from the constants, and leaves one node,
`_in_graph`. AOTAutograd runs that on fake tensors, and records the forward and backward kernels.
Its disk cache takes no graph with such a node, so the formula is traced anew in each process.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import NewGlobalVariable
from torch._dynamo.variables.base import AttributeMutationNew
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from treadle.errors import ArgumentError
from treadle.frontend import arrays, autograd, captures, graph_operator, symbolic
from treadle.frontend.arguments import Instance, top_level
from treadle.frontend.state import State
from treadle.frontend.tracing import SCALAR
from treadle.frontend.variants import Variant, layouts_of
from treadle.ir.dtypes import as_dtype
from treadle.runtime.device import CUDA, Device
from treadle.runtime.libraries import call_untraced

_LEAF, _CONSTANT, _INSTANCE = "leaf", "constant", "instance"


def _form(value: Any, leaves: list[Any], constants: list[Any]) -> Any:
    """How to put `value` together again, from what this adds to the two lists."""
    if isinstance(value, torch.Tensor) or type(value) in (int, float):
        leaves.append(value)
        return _LEAF
    if isinstance(value, dict):
        return dict, tuple(value), tuple([_form(e, leaves, constants) for e in value.values()])
    if isinstance(value, (tuple, list, slice)):
        items = (value.start, value.stop, value.step) if isinstance(value, slice) else value
        return type(value), (), tuple([_form(each, leaves, constants) for each in items])
    if isinstance(value, Instance):
        constants.append(value.value)
        return _INSTANCE
    if callable(value):
        id(value)  # Dynamo then tells two closures of one code apart.
    constants.append(value)
    return _CONSTANT


def _filled(form: Any, leaves: Iterator[Any], constants: Iterator[Any]) -> Any:
    if form == _INSTANCE:
        return Instance(next(constants))
    if isinstance(form, str):
        return next(leaves if form == _LEAF else constants)
    kind, keys, parts = form
    items = [_filled(each, leaves, constants) for each in parts]
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    return kind(*items) if kind is slice or hasattr(kind, "_fields") else kind(items)


@dataclass(eq=False)
class _Site:
    """One call in one graph. It lives as long as the graph's guards do."""

    state: State
    function: Callable[..., Any]
    form: Any
    constants: Sequence[Any]
    traced: Callable[..., Any]
    tests: list[captures.Test] = field(default_factory=list)

    def arguments(self, leaves: Sequence[Any]) -> Any:
        return _filled(self.form, iter(leaves), iter(self.constants))

    def is_current(self, _: object) -> bool:
        return self.state.traced is self.traced and all(each() for each in self.tests)


_sites = weakref.WeakValueDictionary[str, _Site]()
_count = itertools.count()


def _reads_deferred_change(roots: list[object]) -> bool:
    """Dynamo changes Python's objects only after the graph has run, too late for the formula."""
    effects = InstructionTranslator.current_tx().output.side_effects
    ids, names = captures.reached(roots)
    for key, variable in effects.id_to_variable.items():
        if (key in ids or isinstance(variable, NewGlobalVariable)) and effects.is_modified(
            variable
        ):
            stored = effects.store_attr_mutations.get(variable)
            is_new = isinstance(variable.mutation_type, AttributeMutationNew)
            if is_new or not stored or any(e in names or e == "cell_contents" for e in stored):
                return True
    return False


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _new_site(state: State, function: Callable[..., Any], form: Any, *constants: Any) -> str:
    """Dynamo runs this once, as it traces. It gives no name if the call cannot join the graph."""
    if _reads_deferred_change([state.traced, *constants]):
        return ""
    name = f"{state.name}-{next(_count)}"
    _sites[name] = site = _Site(state, function, form, constants, state.traced)

    def add_guard(builder: Any, guard: Any) -> None:
        reason = f"what the jit function {state.name} captured is unchanged"
        builder.guard_manager.root.add_lambda_guard(site.is_current, [reason], guard.user_stack)

    # Dynamo never sees the formula's code, so it would not watch its globals and closures.
    install_guard(GlobalStateSource().make_guard(add_guard))
    return name


def call(
    state: State,
    function: Callable[..., Any],
    plain: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """`plain(args, kwargs)` takes the calls that cannot join a graph."""
    leaves: list[Any] = []
    constants: list[Any] = []
    form = _form((args, kwargs), leaves, constants)
    has_tensors = any(isinstance(each, torch.Tensor) for each in leaves)
    has_others = any(hasattr(type(each), "__dlpack__") for each in constants)
    if has_tensors and not has_others and (site := _new_site(state, function, form, *constants)):
        return _in_graph(site, *leaves)
    torch._dynamo.graph_break(
        "a jit function takes an array that is no tensor, or reads a Python object that the "
        "compiled code makes or changes"
    )
    return call_untraced(plain, args, kwargs)


def _example(value: Any, name: str) -> Any:
    """The value in the call that is being traced. Reading it adds no guard."""
    if not isinstance(value, torch.SymInt | torch.SymFloat):
        return value
    if value.node.hint is None:
        raise ArgumentError(
            f"a size or a number in this call of {name} depends on data, so torch.compile has no "
            "example of it",
            hint="call it outside the compiled function, or pass a number as a tensor of rank 0",
        )
    return (int if isinstance(value, torch.SymInt) else float)(value.node.hint)


def _spec(tensor: Any, name: str) -> arrays.ArraySpec:
    arrays.refuse_transformed(tensor, f"an argument of {name}")
    if tensor.layout is not torch.strided or tensor.device.type not in ("cpu", "cuda"):
        raise ArgumentError(
            f"{name} takes dense tensors on the CPU or a CUDA GPU, not {tensor.layout} on "
            f"{tensor.device}"
        )
    return arrays.ArraySpec(
        tuple(_example(each, name) for each in tensor.shape),
        tuple(_example(each, name) * tensor.itemsize for each in tensor.stride()),
        as_dtype(str(tensor.dtype).removeprefix("torch.")).numpy,
        Device(CUDA, tensor.device.index) if tensor.is_cuda else arrays.HOST,
    )


def _written(name: str, out: Any, results: Sequence[Any]) -> list[Any]:
    outs = list(out) if isinstance(out, tuple | list) else [out]
    fits = len(outs) == len(results) and all(
        each is None or (each.shape, each.dtype, each.device) == (e.shape, e.dtype, e.device)
        for each, e in zip(outs, results, strict=True)
    )
    if not fits:
        wanted = ", ".join(f"{each.dtype}{list(each.shape)} on {each.device}" for each in results)
        raise ArgumentError(f"out of {name} must be like its results: {wanted}")
    if arrays.is_recorded(outs, results):
        raise ArgumentError(
            f"a tensor requires grad, but autograd cannot follow out= of {name}",
            hint="leave out= out, or call it under torch.no_grad()",
        )
    return [e if each is None else each.copy_(e) for each, e in zip(outs, results, strict=True)]


def _traced(site: _Site, leaves: Sequence[Any]) -> Any:
    state, name = site.state, site.state.name
    examples = [_spec(e, name) if torch.is_tensor(e) else _example(e, name) for e in leaves]
    args, kwargs = site.arguments(examples)
    kwargs.pop("out", None)
    call, _, _, target = state.bind(args, kwargs)
    originals = {id(example): each for example, each in zip(examples, leaves, strict=True)}
    if defaults := [each.name for each in call.arrays if id(each.given) not in originals]:
        raise ArgumentError(
            f"torch.compile cannot see the default of {defaults[0]} of {name}", hint="pass it"
        )
    tensors = [originals[id(each.given)] for each in call.arrays]

    args, kwargs = site.arguments(leaves)
    out = kwargs.pop("out", None)
    (bound := state.signature.bind(*args, **kwargs)).apply_defaults()
    named = {label: value for label, _, value in top_level(bound)}
    scalars = [named[each.name] for each in call.scalars]
    for each in leaves:
        # A number that is also passed as a constant must be fixed.
        if sum(each is e for e in leaves) > sum(each is e for e in scalars):
            symbolic.fixed(each)
    given = {(at, e): size for at, each in enumerate(tensors) for e, size in enumerate(each.shape)}
    changing = frozenset(slot for slot, size in given.items() if not is_concrete_int(size))
    given |= {(SCALAR, at): each for at, each in enumerate(scalars)}

    needs = tuple(torch.is_grad_enabled() and each.requires_grad for each in tensors)
    layouts = layouts_of(call, [])

    def build(variant: Variant) -> object:
        formula = variant.formula.training(needs).forward if any(needs) else variant.formula
        return formula.kernel(layouts.inputs)

    with state.lock:
        state.refresh()
        variant = state.variants.choose(call, layouts, target, build, changing).variant
        site.tests = state.variants.tests
    formula, trace = variant.formula, variant.program.trace
    values = symbolic.guarded_values(trace, given)
    passed = tuple(values[each] for each in formula.scalars)
    device = (tensors or [each for each in leaves if torch.is_tensor(each)])[0].device
    results = autograd.apply(formula, passed, tensors, device, graph_operator.run)
    results = list(results) if out is None else _written(name, out, results)
    return trace.pack(results) if trace.pack else results[0]


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _in_graph(name: str, *leaves: Any) -> Any:
    site = _sites[name]
    if any(map(is_fake, leaves)):
        return _traced(site, leaves)
    args, kwargs = site.arguments(leaves)
    return site.function(*args, **kwargs)
