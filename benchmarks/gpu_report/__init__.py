"""Runs the tests and the goal rows on a GPU, and writes one Markdown and one JSON file."""
