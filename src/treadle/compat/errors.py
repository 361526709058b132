"""TVM's errors. Programs catch its `InternalError` for their own mistakes, so that is no bug."""

from treadle.errors import TreadleError

__all__ = ["DiagnosticError", "InternalError", "TVMError"]

TVMError = InternalError = DiagnosticError = TreadleError
