"""The library's exceptions, one class for each remedy.

Each also inherits from the built-in classes that existing handlers catch.
"""


class ZarrError(Exception):
    """The base class of every error that is particular to this library."""


class NodeNotFoundError(ZarrError, KeyError, FileNotFoundError):
    """There is no array or group at the path, or a chunk is not stored and `missing="raise"` was given."""

    __str__ = Exception.__str__  # KeyError would quote the message


class NodeExistsError(ZarrError, FileExistsError, ValueError):
    """An array, a group or other files are already where a new array or group was to be created."""


class MetadataError(ZarrError, ValueError):
    """Stored metadata, or the keywords for a new array, are invalid or exceed a limit."""


class UnsupportedError(ZarrError, NotImplementedError, ValueError):
    """The data is valid Zarr, but needs a feature that this library lacks or a package that is not installed."""


class CorruptChunkError(ZarrError, ValueError):
    """Stored bytes do not decode to the chunk that the metadata describes.

    The message names the array and the key. Other chunks can still be read, and writing the whole chunk or shard again
    repairs it.
    """


class UnfinishedError(ZarrError, ValueError):
    """An array was to be used as a whole, but a job that writes it is still running or was interrupted.

    Let the job finish, or run it again. The message says how to take the values as they are.
    """


class StoreError(ZarrError, OSError):
    """The store failed, or denied a request. Such a failure is never read as a missing chunk."""


class AccessDeniedError(StoreError, PermissionError):
    """The file system does not let this user read or change a file."""


class ReadOnlyError(ZarrError, PermissionError, ValueError):
    """A change was asked of a read-only store, or of an array or group that was opened with mode "r"."""


class OutOfMemoryError(ZarrError, MemoryError):
    """The host has too little memory for an array's chunks."""


class DeviceError(ZarrError, RuntimeError):
    """The GPU that was asked for cannot be used. The command `zarr-gpu doctor` says what is missing."""


# zarr-python's names, for the handlers of programs that were written for it.
BaseZarrError = ZarrError
ArrayNotFoundError = GroupNotFoundError = ChunkNotFoundError = NodeNotFoundError
ContainsArrayError = ContainsGroupError = NodeExistsError
MetadataValidationError = MetadataError
