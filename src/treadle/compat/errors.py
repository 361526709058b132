"""TVM's error classes. Its `InternalError` is also raised for user errors, unlike Treadle's."""

from treadle.errors import TreadleError

__all__ = ["DiagnosticError", "InternalError", "TVMError"]

TVMError = InternalError = DiagnosticError = TreadleError
