"""Run-time checks for what the verifier did not prove."""
