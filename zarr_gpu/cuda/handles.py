"""The base of objects that own CUDA handles."""

from typing import NoReturn


class OwnsHandles:
    """Refuses to be pickled or copied. CuPy copies a stream's or event's raw handle, and the copy then destroys it."""

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} owns CUDA handles, and cannot be pickled or copied")
