"""Types, terms and their notation."""
