"""Selections to tables of chunks and projections. NumPy only."""
