"""The calls of a `jit` function that autograd records."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from treadle.frontend import arrays, autograd, shortcuts
from treadle.frontend.arguments import Call, by_name
from treadle.frontend.formulas import Formula
from treadle.frontend.shortcuts import Position, Shortcut
from treadle.frontend.state import State
from treadle.frontend.variants import Chosen, Variant, layouts_of
from treadle.runtime.fast_call import call_key, notice_pytorch


def _as_tensor(array: Any) -> Any:
    return array if isinstance(array, torch.Tensor) else torch.from_dlpack(array)


def _step(
    formula: Formula,
    places: Sequence[int],
    scalars: Sequence[Any],
    pack: Callable[[list[Any]], Any] | None,
) -> Shortcut:
    """A call from flat arguments. A scalar is a `Position` among them, or a fixed value."""

    def call(values: tuple[Any, ...]) -> Any:
        tensors = [values[at] for at in places]
        if not (torch.is_grad_enabled() and any([each.requires_grad for each in tensors])):  # noqa: C419
            return None
        given = tuple([values[each] if type(each) is Position else each for each in scalars])
        step = formula, given, tensors[0].device, autograd.run
        results = autograd.JitFunction.apply(step, *tensors)
        return pack(list(results[: len(formula.results)])) if pack else results[0]

    return call


class Steps:
    """One function's recorded calls, with a shortcut for each kind that it has seen."""

    def __init__(self, state: State) -> None:
        self._state, self._native_key = state, call_key()
        self._shortcuts: dict[Hashable, Shortcut] = {}
        notice_pytorch()

    def known(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The results, or None if the call has no shortcut or is not recorded."""
        tests = self._state.variants.tests
        values, key = self._key(args, kwargs)
        step = self._shortcuts.get(key)
        return step(values) if step and all(each() for each in tests) else None

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        state = self._state
        with torch.no_grad():
            call, _, _, target = state.bind(args, kwargs)
        tensors = [_as_tensor(each.given) for each in call.arrays]
        needs, layouts = tuple(each.requires_grad for each in tensors), layouts_of(call, [])

        def build(variant: Variant) -> object:
            return variant.formula.training(needs).forward.kernel(layouts.inputs)

        with state.lock:
            state.refresh()
            chosen = state.variants.choose(call, layouts, target, build)
            self._remember(args, kwargs, call, chosen)
        formula, pack = chosen.variant.formula, chosen.variant.program.trace.pack
        scalars = tuple(chosen.values[each] for each in formula.scalars)
        results = autograd.apply(formula, scalars, tensors, tensors[0].device)
        return pack(list(results)) if pack else results[0]

    def _key(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        """The flat arguments, and their key as if none of them required grad."""
        values, form = shortcuts.flatten(args, kwargs)
        plain = [each.detach() if getattr(each, "requires_grad", 0) else each for each in values]
        key = None if form is None else self._native_key(*plain)
        return values, key and (key, form, self._state.variants.generation)

    def _remember(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], call: Call, chosen: Chosen
    ) -> None:
        (values, key), trace = self._key(args, kwargs), chosen.variant.program.trace
        marked_args, marked_kwargs = shortcuts.positions(args, kwargs)
        marked = by_name(self._state.signature.bind(*marked_args, **marked_kwargs))
        is_plain = all(e.name in marked and arrays.torch_of(e.given) for e in call.arrays)
        if key is None or trace.tests_floats or not is_plain:
            return
        passed = {var: marked.get(call.scalars[at].name) for at, var in trace.scalars.items()}
        formula = chosen.variant.formula
        scalars = [
            chosen.values[e] if passed.get(e) is None else passed[e] for e in formula.scalars
        ]
        step = _step(formula, [marked[e.name] for e in call.arrays], scalars, trace.pack)
        if len(self._shortcuts) >= shortcuts.MOST_KEPT:
            self._shortcuts.clear()
        self._shortcuts[key] = shortcuts.holding_constants(step, [*args, *kwargs.values(), *values])
