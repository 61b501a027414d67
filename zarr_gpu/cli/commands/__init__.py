"""A module per command, named as it is typed.

Its docstring is its help. `add_arguments(parser)` declares its options, and `run(arguments)` returns the exit status.
"""
