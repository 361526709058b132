"""`tvm.testing`. Only its decorators and fixtures need pytest."""
