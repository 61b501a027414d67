"""Mutated input for every kernel that parses stored bytes. `python -m tests.fuzz` runs it under sanitizers."""
