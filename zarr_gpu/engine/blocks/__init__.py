"""Streams arrays of any size through memory, a block at a time."""
