"""From the keywords of `create_array` to a new array."""
