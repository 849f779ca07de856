"""Checks on the rules and on users' aggregates."""
