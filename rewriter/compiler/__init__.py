"""Terms to their canonical form, by the rules."""
