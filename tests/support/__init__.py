"""Helpers and mocks that the tests share. No test module imports another."""
