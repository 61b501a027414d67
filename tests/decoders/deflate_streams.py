"""gzip and zlib streams of every kind that zlib, libdeflate and ISA-L write."""

import gzip
import io
import zlib

import deflate
from isal import isal_zlib

from tests.decoders.samples import samples

GZIP_BITS = 31


def with_zlib(data, level=6, bits=15, memory=8, strategy=zlib.Z_DEFAULT_STRATEGY, flush_bytes=None):
    compressor, step = zlib.compressobj(level, zlib.DEFLATED, bits, memory, strategy), flush_bytes or len(data)
    flush = zlib.Z_SYNC_FLUSH if flush_bytes else zlib.Z_NO_FLUSH
    parts = [compressor.compress(data[at : at + step]) + compressor.flush(flush) for at in range(0, len(data), step)]
    return b"".join(parts) + compressor.flush()


def with_a_name(data):
    with gzip.GzipFile("chunk.bin", "wb", fileobj=(file := io.BytesIO()), mtime=1) as member:
        member.write(data)
    return file.getvalue()


def with_extra_field_and_comment(data):
    member = gzip.compress(data, mtime=0)
    return member[:3] + bytes([4 | 16]) + member[4:10] + b"\x06\0AB\x02\0\0\0" + b"a comment\0" + member[10:]


WRITERS = {
    "zlib 1": lambda data: with_zlib(data, 1),
    "gzip 9": lambda data: with_zlib(data, 9, GZIP_BITS),
    "stored": lambda data: with_zlib(data, 0, GZIP_BITS),
    "fixed codes": lambda data: with_zlib(data, strategy=zlib.Z_FIXED),
    "no matches": lambda data: with_zlib(data, strategy=zlib.Z_HUFFMAN_ONLY),
    "runs": lambda data: with_zlib(data, strategy=zlib.Z_RLE),
    "small window and blocks": lambda data: with_zlib(data, bits=9, memory=3),
    "flushed": lambda data: with_zlib(data, flush_bytes=1000),
    "libdeflate 1": lambda data: bytes(deflate.gzip_compress(data, 1)),
    "libdeflate 12": lambda data: bytes(deflate.zlib_compress(data, 12)),
    "ISA-L": lambda data: isal_zlib.compress(data, 1),
    "named": with_a_name,
    "extra field and comment": with_extra_field_and_comment,
    "three members": lambda data: b"".join(gzip.compress(part, mtime=0) for part in (data[:77], b"", data[77:])),
}


def cases(size, writers=WRITERS):
    """(name, stored, decoded)"""
    named = samples(size).items()
    return [(f"{name}, {writer}", WRITERS[writer](data), data) for name, data in named for writer in writers]
