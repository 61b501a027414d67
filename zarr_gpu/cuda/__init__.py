"""The only code that imports CuPy or nvCOMP, and only once a GPU is asked for."""
