// What the zstd format fixes, for the decoder and the encoder. It is RFC 8878.

constexpr u32 NONE = 0xffffffffu;
constexpr u32 MAX_BLOCK = 128 << 10;  // decoded bytes in one block
constexpr u32 MIN_MATCH = 3, BLOCK_HEADER = 3;
constexpr u32 FRAME_MAGIC = 0xFD2FB528, SKIPPABLE_MAGIC = 0x184D2A50;

enum Coding { RAW, RLE, COMPRESSED, TREELESS };  // of a block (the first three) or of its literals
enum TableMode { PREDEFINED, SINGLE_SYMBOL, DESCRIBED, REPEATED };
enum Field { LITERAL_LENGTH, OFFSET, MATCH_LENGTH, FIELDS };

// Huffman-coded literals.
constexpr u32 MAX_HUFFMAN_LOG = 11, MAX_WEIGHT_LOG = 6, ALPHABET = 256;
constexpr u32 STREAMS = 4, JUMP_TABLE = 6;

// FSE tables. States run from 2^log to 2^(log+1) - 1. An entry is `prefix << 6 | symbol`, and the
// next state is the prefix followed by as many stream bits as bring it back into that range.
constexpr u32 SYMBOL_BITS = 6, SYMBOL_MASK = 63, MIN_FSE_LOG = 5;

struct Distribution {
    u32 log, symbols;
    short counts[SYMBOL_MASK + 1];  // -1 means "less than one"
};

// Uses up the distribution. Entries lie STRIDE apart.
template <u32 STRIDE>
DEVICE void build_fse_table(Distribution& distribution, u16* table) {
    short* counts = distribution.counts;
    u32 size = 1u << distribution.log, common = size, step = size / 2 + size / 8 + 3;
    for (u32 symbol = 0; symbol < distribution.symbols; symbol++)
        if (counts[symbol] < 0) table[--common * STRIDE] = 1 << SYMBOL_BITS | symbol;
    // The step is odd, so `size` steps visit every entry once.
    for (u32 i = 0, symbol = NONE, left = 0; i < size; i++) {
        u32 at = i * step & (size - 1);
        if (at >= common) continue;
        while (int(left) <= 0) left = counts[++symbol];
        table[at * STRIDE] = symbol;
        left--;
    }
    for (u32 at = 0; at < common; at++) {
        u32 symbol = table[at * STRIDE];
        table[at * STRIDE] = counts[symbol]++ << SYMBOL_BITS | symbol;
    }
}

// The three fields of a sequence.
constexpr u32 LENGTH_LOG = 9, OFFSET_LOG = 8, TABLE_ENTRIES = 2 * (1 << LENGTH_LOG) + (1 << OFFSET_LOG);
constexpr u32 LITERAL_CODES = 36, MATCH_CODES = 53, OFFSET_CODES = 32;

struct FieldFormat {
    u32 codes, max_log, table_at, default_codes, default_log;
    signed char defaults[MATCH_CODES];
};

__device__ const FieldFormat FORMATS[FIELDS] = {
    {LITERAL_CODES, LENGTH_LOG, 0, 36, 6,
     {4, 3, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2, 2, 3, 2, 1, 1, 1, 1, 1, -1, -1, -1, -1}},
    {OFFSET_CODES, OFFSET_LOG, 2 << LENGTH_LOG, 29, 5,
     {1, 1, 1, 1, 1, 1, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1}},
    {MATCH_CODES, LENGTH_LOG, 1 << LENGTH_LOG, 53, 6,
     {1, 4, 3, 2, 2, 2, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,
      1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1, -1, -1}},
};

// Extra bits of the literal length codes, then of the match length codes.
__device__ const u8 EXTRA_BITS[LITERAL_CODES + MATCH_CODES] = {
    0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 3, 3, 4, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16,
    0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
    1, 1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16};

// A length (less MIN_MATCH for matches) is its code's prefix followed by that many extra bits.
struct LengthCodes { u8 extra_bits[LITERAL_CODES + MATCH_CODES], prefixes[LITERAL_CODES + MATCH_CODES]; };

// Each code starts where the one before it ends.
DEVICE void build_length_codes(LengthCodes& codes) {
    for (u32 code = 0, baseline = 0; code < LITERAL_CODES + MATCH_CODES; code++) {
        if (code == LITERAL_CODES) baseline = 0;
        codes.extra_bits[code] = EXTRA_BITS[code];
        codes.prefixes[code] = baseline >> EXTRA_BITS[code];
        baseline += 1u << EXTRA_BITS[code];
    }
}

DEVICE void set_predefined(const FieldFormat& format, Distribution& distribution) {
    distribution.log = format.default_log;
    distribution.symbols = format.default_codes;
    for (u32 code = 0; code < format.default_codes; code++) distribution.counts[code] = format.defaults[code];
}

DEVICE void set_single_symbol(u32 symbol, Distribution& distribution) {
    distribution.log = 0;
    distribution.symbols = symbol + 1;
    for (u32 code = 0; code <= symbol; code++) distribution.counts[code] = code == symbol;
}
