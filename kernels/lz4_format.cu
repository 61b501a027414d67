// What the LZ4 block format fixes: https://github.com/lz4/lz4/blob/dev/doc/lz4_Block_format.md.

constexpr u32 LZ4_MIN_MATCH = 4, LZ4_LAST_LITERALS = 5;
constexpr u32 LZ4_LAST_MATCH = 12;  // no match starts closer than this to the end
