"""Stored chunks that are kept on a GPU or on the host."""
