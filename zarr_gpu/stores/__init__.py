"""Where stored bytes live."""
