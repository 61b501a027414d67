"""The records of a zip file, and its compression methods.

https://pkware.cachefly.net/webdocs/casestudies/APPNOTE.TXT
"""

import io
import struct
import time
import zlib
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from typing import Any, NamedTuple

from zarr_gpu.errors import CorruptChunkError, StoreError, UnsupportedError
from zarr_gpu.limits import GiB, MiB
from zarr_gpu.stores.base import Buffer

STORED, _DEFLATE, _BZIP2, _LZMA = 0, 8, 12, 14
LOCAL_HEADER = struct.Struct("<4s5H3I2H")
BLOCK_BYTES = 4 * MiB
# An entry takes about 100 bytes, so this holds ten million.
MAX_DIRECTORY_BYTES = 1 * GiB

_CENTRAL_HEADER = struct.Struct("<4s6H3I5H2I")
_ENCRYPTED, _SIZES_FOLLOW, _UTF8 = 1, 8, 0x800
_IN_ZIP64 = 0xFFFFFFFF  # stands for a value that is in the extra field
_PLAIN_VERSION, _ZIP64_VERSION, _MADE_ON_UNIX = 20, 45, 3 << 8


class Entry(NamedTuple):
    offset: int  # of its local header
    size: int
    stored_size: int
    crc: int
    method: int
    flags: int
    time: int
    date: int
    attributes: int


def _dos_time(moment: tuple[int, ...]) -> tuple[int, int]:
    year, month, day, hour, minute, second = moment[:6]
    return hour << 11 | minute << 5 | second // 2, min(max(year - 1980, 0), 127) << 9 | month << 5 | day


def new_entry(offset: int, size: int, crc: int) -> Entry:
    return Entry(offset, size, size, crc, STORED, _UTF8, *_dos_time(time.localtime()), 0o100644 << 16)


def moved_entry(entry: Entry, offset: int) -> Entry:
    return entry._replace(offset=offset, flags=entry.flags & ~_SIZES_FOLLOW)


def checksum(data: Buffer, crc: int = 0) -> int:
    from isal import isal_zlib

    return isal_zlib.crc32(data, crc)


def _common_fields(name: str, entry: Entry, large: bool) -> tuple[bytes, tuple[int, ...]]:
    encoded = name.encode("utf-8" if entry.flags & _UTF8 else "cp437")
    if len(encoded) > 0xFFFF:
        raise ValueError(f"a name in a zip file has at most 65,535 bytes, not {len(encoded)}")
    sizes = (_IN_ZIP64, _IN_ZIP64) if large else (entry.stored_size, entry.size)
    version = _ZIP64_VERSION if large else _PLAIN_VERSION
    return encoded, (version, entry.flags, entry.method, entry.time, entry.date, entry.crc, *sizes, len(encoded))


def local_header(name: str, entry: Entry) -> bytes:
    large = max(entry.size, entry.stored_size) >= _IN_ZIP64
    extra = struct.pack("<2H2Q", 1, 16, entry.size, entry.stored_size) if large else b""
    encoded, fields = _common_fields(name, entry, large)
    return LOCAL_HEADER.pack(b"PK\3\4", *fields, len(extra)) + encoded + extra


def central_header(name: str, entry: Entry) -> bytes:
    large = max(entry.size, entry.stored_size, entry.offset) >= _IN_ZIP64
    extra = struct.pack("<2H3Q", 1, 24, entry.size, entry.stored_size, entry.offset) if large else b""
    encoded, fields = _common_fields(name, entry, large)
    place = (0, 0, 0, entry.attributes, _IN_ZIP64 if large else entry.offset)
    return _CENTRAL_HEADER.pack(b"PK\1\2", _MADE_ON_UNIX | fields[0], *fields, len(extra), *place) + encoded + extra


def directory_bytes(headers: Collection[bytes], offset: int, comment: bytes = b"") -> bytes:
    """All that follows the last entry, which ends at `offset`."""
    joined, count = b"".join(headers), len(headers)
    size, large = len(joined), b""
    if count >= 0xFFFF or offset + size >= _IN_ZIP64:
        large = struct.pack("<4sQ2H2I4Q", b"PK\6\6", 44, *[_ZIP64_VERSION] * 2, 0, 0, count, count, size, offset)
        large += struct.pack("<4sIQI", b"PK\6\7", 0, offset + size, 1)
    count, size, offset = min(count, 0xFFFF), min(size, _IN_ZIP64), min(offset, _IN_ZIP64)
    return joined + large + struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, count, count, size, offset, len(comment)) + comment


def evident_data_offset(name: str, entry: Entry, record_offsets: Container[int]) -> int | None:
    """Where an entry's bytes start, if the next record leaves its local header room for nothing but the name."""
    start = entry.offset + LOCAL_HEADER.size + len(name)
    is_plain = name.isascii() and not entry.flags & _ENCRYPTED
    return start if is_plain and start + entry.stored_size in record_offsets else None


def data_offset(name: str, entry: Entry, header: Buffer) -> int:
    """Where an entry's bytes start, from the fixed part of its local header."""
    if len(header) != LOCAL_HEADER.size or bytes(header[:4]) != b"PK\3\4":
        raise CorruptChunkError(f"{name}: the zip entry's header is damaged")
    if entry.flags & _ENCRYPTED:
        raise UnsupportedError(f"{name}: the zip entry is encrypted")
    return entry.offset + LOCAL_HEADER.size + sum(LOCAL_HEADER.unpack(header)[-2:])


class _RangedFile(io.RawIOBase):
    def __init__(self, size: int, read: Callable[[int, int], bytes]) -> None:
        self._size, self._read, self._position = size, read, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._size - self._position)
        size = left if size < 0 else min(size, left)
        if size > MAX_DIRECTORY_BYTES:
            raise ValueError(f"its directory has {size} bytes; the limit is {MAX_DIRECTORY_BYTES}")
        self._position += size
        return self._read(self._position - size, size) if size else b""


def read_directory(name: str, size: int, read: Callable[[int, int], bytes]) -> tuple[dict[str, Entry], int, bytes]:
    """The last entry of each name, where the directory starts, and the file's comment."""
    import zipfile

    try:
        archive = zipfile.ZipFile(_RangedFile(size, read))
    except (zipfile.BadZipFile, ValueError, NotImplementedError, struct.error, OSError) as error:
        # zipfile takes any OSError near the end for a sign that this is no zip file.
        for cause in (error, error.__context__):
            if isinstance(cause, StoreError):
                raise cause from None
        raise StoreError(f"{name} is not a sound zip file: {error}") from None
    entries = {}
    for info in archive.infolist():
        sizes_agree = (
            info.compress_type != STORED or info.flag_bits & _ENCRYPTED or info.file_size == info.compress_size
        )
        inside = 0 <= info.header_offset <= archive.start_dir - info.compress_size
        if not (sizes_agree and inside and info.file_size < 1 << 62):
            raise StoreError(f"{name} is not a sound zip file: {info.filename!r} has an impossible place or size")
        fields = info.header_offset, info.file_size, info.compress_size, info.CRC, info.compress_type, info.flag_bits
        entries[info.filename] = Entry(*fields, *_dos_time(info.date_time), info.external_attr)
    return entries, archive.start_dir, archive.comment


def with_slashes(entries: dict[str, Entry]) -> dict[str, Entry]:
    """Some tools of Windows part folders by backslashes. Without any, the result is `entries` itself."""
    if "\\" not in "".join(entries):
        return entries
    return {name.replace("\\", "/"): entry for name, entry in entries.items()}


def _decompressor(name: str, entry: Entry, first: bytes) -> tuple[Any, bytes]:
    if entry.method == _DEFLATE:
        return zlib.decompressobj(-15), first
    if entry.method == _BZIP2:
        import bz2

        return bz2.BZ2Decompressor(), first
    if entry.method == _LZMA:
        import lzma

        # After a version and a length come the five bytes that also start an .lzma file, which then has the size.
        header = first[4:9] + struct.pack("<Q", entry.size)
        return lzma.LZMADecompressor(lzma.FORMAT_ALONE, memlimit=2 * GiB), header + first[9:]
    raise UnsupportedError(f"{name}: zip compression method {entry.method} is not supported")


def _decompress(name: str, entry: Entry, blocks: Iterable[bytes]) -> Iterator[bytes]:
    decompressor = None
    for block in blocks:
        if decompressor is None:
            decompressor, block = _decompressor(name, entry, block)
        while not decompressor.eof:
            try:
                output = decompressor.decompress(block, BLOCK_BYTES)
            except Exception as error:  # each library has its own class
                raise CorruptChunkError(f"{name}: the zip entry does not decompress: {error}") from None
            if not output:
                break
            yield output
            block = getattr(decompressor, "unconsumed_tail", b"")


def expand_entry(name: str, entry: Entry, blocks: Iterable[bytes]) -> Iterator[bytes]:
    """An entry's content in bounded blocks, checked against its declared size and checksum."""
    size = crc = 0
    for block in blocks if entry.method == STORED else _decompress(name, entry, blocks):
        size, crc = size + len(block), checksum(block, crc)
        if size > entry.size:
            break
        yield block
    check_entry(name, entry, size, crc)


def check_entry(name: str, entry: Entry, size: int, crc: int) -> None:
    if (size, crc) != (entry.size, entry.crc):
        raise CorruptChunkError(f"{name}: the zip entry does not match its size and checksum")
