"""Checks of rewrite rules: proofs, generated tests, and mutants that show that both can fail."""
