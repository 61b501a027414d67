// The Blosc 1 container: https://github.com/Blosc/c-blosc/blob/main/README_CHUNK_FORMAT.rst.
// A frame is a header, the offset of each block, and the blocks. A block is one stream, or one for each
// byte of the item; a stream is its stored size, then its bytes, raw if that is also its decoded size.

constexpr u32 BLOSC_HEADER_BYTES = 16, BLOSC_WORD = 4;
constexpr u32 BLOSC_VERSION = 2, BLOSC_CODEC_VERSION = 1;
constexpr u32 BLOSC_MAX_BYTES = 0x7fffffff - BLOSC_HEADER_BYTES;
constexpr u32 BLOSC_MAX_BLOCK_BYTES = (0x7fffffff - 255 * BLOSC_WORD) / 3;

// Positions in the header. The first four are bytes, the others little-endian words.
enum BloscField {
    BLOSC_VERSION_AT = 0,
    BLOSC_CODEC_VERSION_AT = 1,
    BLOSC_FLAGS_AT = 2,
    BLOSC_ITEM_BYTES_AT = 3,
    BLOSC_DECODED_BYTES_AT = 4,
    BLOSC_BLOCK_BYTES_AT = 8,
    BLOSC_STORED_BYTES_AT = 12,
};

constexpr u32 BLOSC_BYTE_SHUFFLED = 1, BLOSC_MEMCPYED = 2, BLOSC_BIT_SHUFFLED = 4;
constexpr u32 BLOSC_RESERVED = 8, BLOSC_UNSPLIT = 16;
constexpr u32 BLOSC_CODEC_SHIFT = 5, BLOSC_LZ4 = 1, BLOSC_ZSTD = 4;  // the flags' top bits; lz4hc is BLOSC_LZ4

// The number of streams in a whole block. A shorter last block is always one stream.
DEVICE u32 blosc_splits(u32 flags, u32 item_bytes, u32 block_bytes) {
    constexpr u32 MAX_SPLITS = 16, MIN_SPLIT_BYTES = 128;
    bool split = !(flags & BLOSC_UNSPLIT) && item_bytes <= MAX_SPLITS && block_bytes / item_bytes >= MIN_SPLIT_BYTES;
    return split ? item_bytes : 1;
}
