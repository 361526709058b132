"""Index arithmetic: linear forms, a prover of inequalities, and the simplifier."""
