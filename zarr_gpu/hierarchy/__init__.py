"""Arrays and groups in a store: finding, creating, changing and deleting their documents."""
