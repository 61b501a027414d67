"""zstd frames of every kind: from libzstd, and assembled here where encoders rarely write them."""

import numpy as np
import zstandard

from tests.decoders.samples import samples

RAW_BLOCK, COMPRESSED_BLOCK = 0, 2


def compress(data, level=3, **options):
    parameters = zstandard.ZstdCompressionParameters.from_level(level, source_size=len(data), **options)
    return zstandard.ZstdCompressor(compression_params=parameters).compress(data)


def flushed(data, step, level=3):
    """One frame without a content size, with a block every `step` bytes."""
    stream = zstandard.ZstdCompressor(level).compressobj()
    pieces = (data[i : i + step] for i in range(0, len(data), step))
    blocks = b"".join(stream.compress(piece) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for piece in pieces)
    return blocks + stream.flush()


def skippable(payload):
    return b"\x53\x2a\x4d\x18" + len(payload).to_bytes(4, "little") + payload


def block(coding, content, last=False):
    return (last | coding << 1 | len(content) << 3).to_bytes(3, "little") + content


def uniform_block(count, literal_length, offset_code, rng):
    """RLE literals and `count` three-byte matches, all with the same codes and random extra bits."""
    literals = (1 | 3 << 2 | count * literal_length << 4).to_bytes(3, "little") + b"q"
    if count < 0x7F00:
        number = bytes([128 + (count >> 8), count & 255])
    else:
        number = b"\xff" + (count - 0x7F00).to_bytes(2, "little")
    bits = count * offset_code
    stream = int.from_bytes(rng.bytes(bits // 8 + 1), "little") % (1 << bits) | 1 << bits
    modes = bytes([0b01010100, literal_length, offset_code, 0])
    return block(COMPRESSED_BLOCK, literals + number + modes + stream.to_bytes(bits // 8 + 1, "little"))


def assembled(layout, raw_bytes=5000):
    """A frame of uniform blocks, and what libzstd makes of it."""
    rng = np.random.default_rng(2)
    blocks = b"".join(uniform_block(*shape, rng) for shape in layout)
    frame = b"\x28\xb5\x2f\xfd\x00\x58" + block(RAW_BLOCK, rng.bytes(raw_bytes)) + blocks + block(RAW_BLOCK, b"", True)
    return frame, zstandard.ZstdDecompressor().decompress(frame, max_output_size=1 << 20)


def small_cases(size, levels):
    """Yields (name, stored, decoded)."""
    repeats = [(3, 0, 11), (200, 0, 1), (1, 0, 1), (90, 1, 1), (5, 0, 0), (2, 2, 10), (300, 0, 1)]
    yield "repeat offsets between blocks", *assembled(repeats)
    for number, (name, data) in enumerate(samples(size).items()):
        for level in levels:
            yield f"{name} level {level}", compress(data, level), data
        yield f"{name} flushed", flushed(data, size // 9, (3, 19)[number % 2]), data
        cut = size // 3
        frames = compress(data[:cut], write_checksum=1) + skippable(b"abc") + compress(b"") + flushed(data[cut:], size)
        yield f"{name} frames", skippable(b"") + frames, data
        yield f"{name} small window", compress(data, window_log=11, write_checksum=1), data
        for length in (1, 2, 7, 33, 255, 256, 511, 512, 513, 1025)[number % 3 :: 3]:
            yield f"{name} first {length}", compress(data[:length], write_checksum=length % 2), data[:length]
        yield f"{name} tiny blocks", flushed(data[:36], 3), data[:36]


def large_cases():
    """Yields (name, stored, decoded) for frames with whole blocks of 128 KiB."""
    yield "most sequences", *assembled([(43690, 0, 0), (32768, 1, 5)])
    mixed = b"".join(samples(21_000).values())
    yield "several blocks", compress(mixed, 7, write_checksum=1), mixed
    page = np.random.default_rng(1).bytes(20_000)
    far = page + bytes(300_000) + page[:15_000] + page
    yield "distant matches", compress(far, window_log=27, enable_ldm=True), far
