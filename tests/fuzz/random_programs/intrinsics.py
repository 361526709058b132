"""The source text of an intrinsic for a pattern, written with `ir_builder` in several styles."""

from contextlib import ExitStack, contextmanager

from .declaration import placeholder_text, stage_text, tuple_text, typed
from .draft import Dice
from .evaluator import REDUCERS
from .language import Apply, Cast, Choice, Const, Load, loaded_tensors, walk, with_children

# How each reducer's accumulators `a` take in the terms `b`.
_PICK = "[tir.Select({wins}, new, old) for old, new in zip(a, b)]"
COMBINE = {
    "sum": "[a[0] + b[0]]",
    "max": "[te.max(a[0], b[0])]",
    "min": "[te.min(a[0], b[0])]",
    "argmax": _PICK.format(wins="b[1] > a[1]"),
    "last_argmax": _PICK.format(wins="te.any(b[1] > a[1], te.all(b[1] == a[1], b[0] > a[0]))"),
    "last_nonzero": _PICK.format(wins="b[0] != 0"),
    "compose_affine": "[a[0] * b[0], a[1] * b[0] + b[1]]",
}
ANY_VIEW = """\
def any_view(x):
    strides = [te.var(f"{x.name}_stride{at}") for at in range(len(x.shape))]
    return tir.decl_buffer(x.shape, x.dtype, x.name, strides=strides, offset_factor=1)"""
CPU_PRELUDE = """\
ticks = []
treadle.register_func("random_tick", lambda: ticks.append(1), override=True)
def copy_region(target, source):
    target.copyfrom(source.numpy())
treadle.register_func("random_copy", copy_region, override=True)"""
TICK = 'ib.emit(tir.call_packed("random_tick"))'
# A kernel cannot count, but the simulator reports this store unless the argument `trap` is zero.
TRAP = 'ib.allocate("int32", 1, name="tripwire")[trap] = 0'


class IntrinsicText(Dice):
    """Its `statements` declare `intrinsic`. Each call that computes terms runs `witness` first."""

    def __init__(self, rng, tiling, pattern, witness, may_copy):
        super().__init__(rng)
        self._pattern, self._stage, self._witness = pattern, pattern.stage, witness
        self._lines, self._depth = [], 0
        self._parts = self._draw_parts(tiling)
        styles = {
            "loops": 4,
            "flat": 2,
            "copies": 3 * may_copy,
            "callback": 1.5 * (witness == TICK),
        }
        self._style = self.weighted(styles | {"vectors": 8 * self._suits_vectors()})

    @property
    def reads_whole_regions(self):
        return self._style in ("copies", "callback")

    def _draw_parts(self, tiling):
        fold = self._stage.reduction
        if fold is None:
            return ["body"]
        adds_init = tiling.stage.reduction.init and not fold.init and tiling.placement != "rfactor"
        if not tiling.has_outer_reduction and not adds_init and self.chance(0.4):
            return ["body"]
        if (fold.init and loaded_tensors(fold.init)) or self.chance(0.25):
            return ["body", None, "update"]
        return [self.one_of("body", "body", None), "reset", "update"]

    def _suits_vectors(self):
        last, nodes = self._stage.axes[-1], list(walk(*self._stage.expressions))
        loads = [node for node in nodes if isinstance(node, Load)]
        in_last_indices = [node for load in loads for node in walk(load.indices[-1])]
        fold = self._stage.reduction
        return (
            last.end in (Const(2), Const(3), Const(4), Const(5), Const(8), Const(16))
            and not self._pattern.tables
            and (fold is None or (fold.reducer in ("sum", "max", "min") and not fold.where))
            and nodes.count(last.var) == in_last_indices.count(last.var)
            and not any(isinstance(node, Cast | Choice) or node.dtype == "bool" for node in nodes)
            and all(len({x.dtype for x in e.operands}) == 1 for e in nodes if isinstance(e, Apply))
        )

    def statements(self):
        pattern = self._pattern
        for var in pattern.variables:
            yield f'{var.name} = te.var("{var.name}", "{var.dtype}")'
        yield from map(placeholder_text, pattern.inputs)
        yield stage_text(self._stage)
        yield ANY_VIEW
        operands = ", ".join(each.name for each in (*pattern.inputs, *self._stage.tensors))
        yield f"binds = {{each: any_view(each) for each in [{operands}]}}"
        yield from (self._function(part) for part in self._parts if part)
        parts = ", ".join(f"{part}(ins, outs)" if part else "None" for part in self._parts)
        op = f"{self._stage.tensors[0].name}.op"
        yield f"names = [each.name for each in {op}.input_tensors]"
        yield f"intrinsic = te.decl_tensor_intrin({op}, lambda ins, outs: ({parts}), binds=binds)"

    def _line(self, text):
        self._lines.append("    " * self._depth + text)

    @contextmanager
    def _block(self, header):
        self._line(header)
        self._depth += 1
        yield
        self._depth -= 1

    @contextmanager
    def _loops(self, extents):
        with ExitStack() as stack:
            for name, extent in extents.items():
                is_short = isinstance(extent, Const) and extent.value < 5
                kind = ', kind="unroll"' if is_short and self.chance(0.1) else ""
                loop = f'with ib.for_range(0, {typed(extent)}, "{name}"{kind}) as {name}:'
                stack.enter_context(self._block(loop))
            yield

    def _function(self, part):
        self._lines = []
        with self._block(f"def {part}(ins, outs):"):
            self._line("ib = tir.ir_builder.create()")
            for at, tensor in enumerate(self._stage.tensors):
                self._line(f"{tensor.name} = ib.buffer_ptr(outs[{at}])")
            if part != "reset":
                self._line(self._witness)
                for tensor in self._pattern.inputs:
                    self._input(tensor)
            self._compute(part)
            self._line("return ib.get()")
        return "\n".join(self._lines)

    def _input(self, tensor):
        """A copy reads the whole region, whatever the formula's conditions."""
        name, given = tensor.name, f'ins[names.index("{tensor.name}")]'
        is_small = all(isinstance(x, Const) for x in tensor.shape)
        is_small &= tensor not in self._pattern.tables
        if not self.reads_whole_regions or not is_small:
            self._line(f"{name} = ib.buffer_ptr({given})")
            return
        self._line(
            f'{name} = ib.allocate("{tensor.dtype}", {tuple_text(tensor.shape)}, "{name}_copy")'
        )
        if self._style == "callback":
            self._line(f'ib.emit(tir.call_packed("random_copy", {name}.asobject(), {given}))')
            return
        extents = {f"c{at}": size for at, size in enumerate(tensor.shape)}
        with self._loops(extents):
            self._line(f"{name}[{', '.join(extents)}] = {given}[{', '.join(extents)}]")

    def _text(self, expr):
        def flattened(node):
            node = with_children(node, flattened)
            if not isinstance(node, Load):
                return node
            flat = node.indices[0]
            for index, size in zip(node.indices[1:], node.tensor.shape[1:], strict=True):
                flat = flat * size + index
            return Load(node.tensor, (flat,))

        return typed(flattened(expr) if self._style == "flat" else expr)

    def _compute(self, part):
        stage, fold = self._stage, self._stage.reduction
        here = tuple(axis.var for axis in stage.axes)
        places = [self._text(Load(tensor, here)) for tensor in stage.tensors]
        terms, axes = list(map(self._text, stage.body)), list(stage.axes)
        if self._style == "vectors":
            last = axes.pop()
            self._line(f"{last.var.name} = tir.Ramp(0, 1, {last.end.value})")
        with self._loops({axis.var.name: axis.end for axis in self.shuffled(axes)}):
            if part != "update":
                for place, value in zip(places, self._starts() if fold else terms, strict=True):
                    self._line(f"{place} = {value}")
            if fold and part != "reset":
                self._accumulate(places, terms)

    def _starts(self):
        fold, dtypes = self._stage.reduction, [term.dtype for term in self._stage.body]
        if fold.init:
            return [self._text(fold.init)]
        identity = REDUCERS[fold.reducer][0](*dtypes)
        return [
            f'tir.const(float("{float(value)}"), "{dtype}")'
            if dtype.startswith("float")
            else typed(Const(value, dtype))
            for value, dtype in zip(identity, dtypes, strict=True)
        ]

    def _accumulate(self, places, terms):
        fold = self._stage.reduction
        with self._loops({axis.var.name: axis.end for axis in fold.axes}), ExitStack() as stack:
            if fold.where:
                stack.enter_context(self._block(f"with ib.if_scope({self._text(fold.where)}):"))
            olds = places if len(places) == 1 else [f'ib.let("old", {x})' for x in places]
            self._line(f"a, b = [{', '.join(olds)}], [{', '.join(terms)}]")
            self._line(f"[{', '.join(places)}] = {COMBINE[fold.reducer]}")
