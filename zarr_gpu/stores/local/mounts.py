"""The mounted file systems that need other system calls than the rest, as Linux lists them."""

import os
import re
import time
from functools import lru_cache
from typing import Literal, TypeAlias

Kind: TypeAlias = Literal["smb", "mountpoint-s3"] | None

_MOUNT_TABLE = "/proc/self/mountinfo"
# A long session may mount a file system after its first write.
_REREAD_SECONDS = 5
_SMB_TYPES = (b"cifs", b"smb3")


def parse_mounts(table: bytes) -> dict[str, Kind]:
    """Return the kind of each mount point, which ends in a slash here. A later mount hides an earlier one."""
    kinds: dict[str, Kind] = {}
    for line in table.split(b"\n"):
        before, _, after = line.partition(b" - ")
        fields, (file_system, source, *_) = before.split(b" "), [*after.split(b" "), b""]
        if len(fields) > 4:
            folder = re.sub(rb"\\([0-3][0-7]{2})", lambda found: bytes([int(found[1], 8)]), fields[4])
            kind: Kind = "smb" if file_system in _SMB_TYPES else None
            kinds[f"{os.fsdecode(folder).rstrip('/')}/"] = "mountpoint-s3" if source == b"mountpoint-s3" else kind
    return kinds


@lru_cache(maxsize=1)
def _mounts(table: str, period: float) -> dict[str, Kind]:
    """Empty where all are ordinary, so that a look-up costs nothing."""
    try:
        with open(table, "rb") as file:
            kinds = parse_mounts(file.read())
    except OSError:
        return {}
    return kinds if any(kinds.values()) else {}


def kind_at(path: str) -> Kind:
    """Return the kind of file system that holds an absolute path without links, or None for an ordinary one."""
    if not (kinds := _mounts(_MOUNT_TABLE, time.monotonic() // _REREAD_SECONDS)):
        return None
    while path and f"{path}/" not in kinds:
        path = path.rpartition("/")[0]
    return kinds.get(f"{path}/")
