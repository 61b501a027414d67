"""Selections to tables of chunks and pieces. NumPy only."""
