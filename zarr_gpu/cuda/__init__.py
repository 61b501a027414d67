"""The only code that imports CuPy, nvCOMP or kvikio, and only at first use."""
