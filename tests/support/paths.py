"""Folders of the repository."""

from pathlib import Path

TESTS = Path(__file__).parents[1]  # Python started here can import `support` and the tests.
ROOT = TESTS.parent
SAVED = TESTS / "saved"
