"""The functions that open and create arrays and groups."""
