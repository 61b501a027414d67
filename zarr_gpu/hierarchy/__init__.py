"""Arrays and groups in a store: how they are found, created, changed and deleted.

A *node* is an array or a group, and a `Place` is a store with a path in it.

- Finding: `nodes`, `consolidation` and `census`.
- Creating: `new_layout` and `new_array` turn keywords into metadata, `creation` checks the path, and `building` writes
  the node out of sight and publishes it, in the staging areas of `staging`.
- Changing: `node` for attributes, `resizing` for the shape, and `assignment` for values from another stored array.
- Deleting: `deletion` tells a node's objects from other files, and `building.delete_node` removes them.
"""
