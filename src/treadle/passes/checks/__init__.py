"""Tests at run time of what the verifier did not prove."""
