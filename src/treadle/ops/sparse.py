"""The sparse operators. Each checks its arguments, and describes the call as a problem."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from treadle.errors import ArgumentError
from treadle.frontend import arrays
from treadle.frontend.arrays import ArraySpec
from treadle.ops import autocast, problems
from treadle.ops.calls import Operand, Operator, Recipe, Zeros
from treadle.ops.fast_path import FastPath
from treadle.ops.matrices import Rows, refilled, rows_of
from treadle.runtime.libraries import call_untraced

_MATRIX = "the starts", "the columns", "the matrix"


def _problem_of(
    matrix: Sequence[ArraySpec], count: int, width: int
) -> tuple[problems.Sparse, list[Any]]:
    starts, columns, values = matrix
    rows, entries = starts.shape[0] - 1, columns.shape[0]
    problem = problems.Sparse(values.dtype.name, starts.dtype.name, rows, count, entries, width)
    return problem, [Operand(at, each.shape) for at, each in enumerate(matrix)]


class _SparseOperator(Operator):
    _first_float, _problem = 2, problems.Sparse

    def __init__(self) -> None:
        super().__init__()
        self._fast_path = FastPath()

    @arrays.reports_out_of_memory
    def _multiply(self, matrix: Any, rows: Rows, dense: tuple[Any, ...], out: Any) -> Any:
        operands = *rows[:3], *dense
        call, opened = self._call_for(operands, rows.shape)
        result = self._execute(call, opened, operands[self._model], out)
        is_plain = all(isinstance(each, int) for each in call.inputs)
        if call.launch and is_plain and call.output_shape == call.result_shape:
            self._fast_path.add(matrix, dense, call.launch, call.result_shape, call.dtype)
        return result

    def _train(self, matrix: Any, dense: Sequence[Any]) -> Any:
        """A call that autograd records."""
        from treadle.ops import sparse_training

        products = sparse_training.Products(spmm._multiply, sddmm._multiply)
        return getattr(sparse_training, self._name)(products, self._check, matrix, *dense)

    def _split(self, given: list[Any]) -> tuple[Sequence[Any], tuple[Any, ...]]:
        rows = rows_of(given[0])
        return (*rows[:3], *given[1:]), rows.shape


class _Spmm(_SparseOperator):
    """`matrix @ x`, for a sparse matrix and a dense matrix or vector."""

    _name, _operands, _model = "spmm", (*_MATRIX, "x"), 3

    def __call__(self, matrix: Any, x: Any, *, out: Any = None) -> Any:
        return call_untraced(self._call, matrix, x, out)

    def _call(self, matrix: Any, x: Any, out: Any) -> Any:
        if (result := self._fast_path.take(matrix, (x,), out)) is not None:
            return result
        if "torch" in sys.modules:
            matrix, x = autocast.widened((matrix, x))
            if out is None and arrays.is_recorded(matrix, x):
                return self._train(matrix, (x,))
        return self._multiply(matrix, rows_of(matrix), (x,), out)

    def _recipe(self, *given: Any) -> Recipe:
        *matrix, x, rows, count = given
        if len(x.shape) not in (1, 2) or x.shape[0] != count:
            raise ArgumentError(
                f"spmm cannot multiply the shapes {(rows, count)} and {x.shape}: x must be a "
                f"vector or a matrix with {count} rows"
            )
        width = (*x.shape, 1)[1]
        problem, inputs = _problem_of(matrix, count, width)
        inputs.append(Operand(3, (count, width)))
        if not problem.entries:
            # One entry that is in no row.
            problem = replace(problem, count=1, entries=1)
            inputs[1:3] = [Zeros((1,), each.dtype) for each in matrix[1:]]
            inputs[3] = Zeros((1, width), x.dtype)
        return Recipe(problem, inputs, (rows, width), (rows, *x.shape[1:]))


class _Sddmm(_SparseOperator):
    """The matrix with each entry multiplied by the dot product of `left[row]` and `right[column]`.

    `out` receives the values, in the order in which the matrix stores them.
    """

    _name, _operands, _model = "sddmm", (*_MATRIX, "left", "right"), 2

    def __call__(self, matrix: Any, left: Any, right: Any, *, out: Any = None) -> Any:
        return call_untraced(self._call, matrix, left, right, out)

    @arrays.reports_out_of_memory
    def _call(self, matrix: Any, left: Any, right: Any, out: Any) -> Any:
        dense = left, right
        if out is None or type(out) is np.ndarray:
            new = self._fast_path.take(matrix, dense, out)
            if new is not None:
                return refilled(matrix, new, out is not None)
        if "torch" in sys.modules:
            matrix, left, right = autocast.widened((matrix, *dense))
            dense = left, right
            if out is None and arrays.is_recorded(matrix, *dense):
                return self._train(matrix, dense)
        rows = rows_of(matrix)
        _, _, values, _, order, refill = rows
        if order is None:
            new = self._multiply(matrix, rows, dense, out)
        else:
            places = np.empty_like(order)
            places[order] = np.arange(len(order))
            new = self._multiply(matrix, rows, dense, None)[places]
            if out is not None:
                computed = arrays.as_array(new, "the result")
                size, _, dtype, device = arrays.spec_of(computed)
                arrays.assign(self._checked_out(out, size, dtype, device), computed)
        if out is not None:
            is_alike = type(out) is type(values)
            new = out if is_alike else arrays.wrap_like(values, arrays.as_array(out, "out"))
        return refill(new, out is not None)

    def _recipe(self, *given: Any) -> Recipe:
        *matrix, left, right, rows, count = given
        width = left.shape[-1] if left.shape else 0
        if (left.shape, right.shape) != ((rows, width), (count, width)):
            raise ArgumentError(
                f"for a matrix of shape {(rows, count)}, sddmm takes left as ({rows}, width) and "
                f"right as ({count}, width), not {left.shape} and {right.shape}",
                hint="right has a row for each column of the matrix, so it is not transposed",
            )
        problem, inputs = _problem_of(matrix, count, max(width, 1))
        if width:
            inputs += [Operand(3, left.shape), Operand(4, right.shape)]
        else:
            inputs += [Zeros((rows, 1), left.dtype), Zeros((count, 1), left.dtype)]
        return Recipe(problem, inputs, (problem.entries,), (problem.entries,))


spmm, sddmm = _Spmm(), _Sddmm()
