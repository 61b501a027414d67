"""One class per remedy. Each also inherits the built-in class that existing handlers catch."""


class ZarrError(Exception):
    """Base of every error that is particular to this library."""


class NodeNotFoundError(ZarrError, KeyError, FileNotFoundError):
    """No array or group is at the path, or a chunk is absent under `missing="raise"`."""

    __str__ = Exception.__str__  # KeyError would quote the message


class NodeExistsError(ZarrError, FileExistsError, ValueError):
    """Something is already where a node was to be created."""


class MetadataError(ZarrError, ValueError):
    """A metadata document is invalid, or past a limit."""


class UnsupportedError(ZarrError, NotImplementedError, ValueError):
    """The store is valid, but needs a feature or a package that is not here."""


class CorruptChunkError(ZarrError, ValueError):
    """Stored bytes do not decode to the chunk that the metadata describes."""


class UnfinishedError(ZarrError, ValueError):
    """An array was to be taken as whole, and a job that writes it is running or was interrupted."""


class StoreError(ZarrError, OSError):
    """The store failed or refused. Never taken for a missing chunk."""


class AccessDeniedError(StoreError, PermissionError):
    """The file system does not let this user read or change a file."""


class ReadOnlyError(ZarrError, PermissionError, ValueError):
    """A write to something opened for reading."""


class OutOfMemoryError(ZarrError, MemoryError):
    """The host has too little memory for an array's chunks."""


class DeviceError(ZarrError, RuntimeError):
    """The GPU that was asked for cannot be used."""


# zarr-python's names, for the handlers of programs that were written for it.
BaseZarrError = ZarrError
ArrayNotFoundError = GroupNotFoundError = ChunkNotFoundError = NodeNotFoundError
ContainsArrayError = ContainsGroupError = NodeExistsError
MetadataValidationError = MetadataError
