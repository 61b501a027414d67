"""Other libraries on top of this one. Each module imports its own, so none is loaded until it is used."""
