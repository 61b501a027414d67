// Readers of bytes, of backward bit streams and of FSE tables. None reads outside its range.

// A range of source bytes that reads as zero outside its bounds.
struct Bytes {
    const u8* data;
    u32 size;

    METHOD u32 operator[](u32 at) const { return at < size ? data[at] : 0; }
    METHOD Bytes from(u32 at) const { return {data + min(at, size), size - min(at, size)}; }
    METHOD Bytes first(u32 count) const { return {data, min(count, size)}; }

    METHOD u32 little_endian(u32 at, u32 count) const {
        u32 value = 0;
#pragma unroll
        for (u32 i = 0; i < 4; i++) value |= i < count ? (*this)[at + i] << 8 * i : 0;
        return value;
    }

    // Up to 16 bits; `at` may be negative.
    METHOD u32 bits(int at, u32 count) const { return little_endian(at >> 3, 3) >> (at & 7) & ((1u << count) - 1); }
};

DEVICE Bytes content_of(const Block& block) { return {block.content, block.content_size}; }

// The next 96 bits of a stream, most significant first.
struct Window {
    u32 a, b, c;
    METHOD void skip(u32 count) {  // modulo 32
        a = append_bits(a, b, count);
        b = append_bits(b, c, count);
        c = append_bits(c, 0, count);
    }
};

constexpr u32 RING_WORDS = 64, RING_MIRROR = 3, RING_ROWS = RING_WORDS + RING_MIRROR;
constexpr u32 WINDOW_BITS = 96, FETCH_WORDS = 8;

// Sixteen bytes that straddle an end of the stream.
static __device__ __noinline__ uint4 load_edge(Bytes stream, int at) {
    return {stream.little_endian(at, 4), stream.little_endian(at + 4, 4), stream.little_endian(at + 8, 4),
            stream.little_endian(at + 12, 4)};
}

// One lane's reader of a backward bit stream. Words pass from global memory through registers (fetched
// a round ahead) into a column of a shared ring, so peek() never waits for global memory.
template <u32 COLUMNS>
struct BitReader {
    Bytes stream;
    u32* ring;
    int top;       // the first 16-byte boundary at or after the stream's end
    u32 consumed;  // bits below top
    u32 filled;    // words below top that have entered the ring
    uint4 upper, lower;

    // False if the stream has no end mark.
    METHOD bool open(Bytes bytes, u32* column) {
        stream = bytes;
        ring = column;
        u32 last = stream[stream.size - 1], padding = -u32(u64(stream.data) + stream.size) % 16;
        top = stream.size + padding;
        consumed = 8 * padding + 8 - high_bit(last | 1);
        filled = 0;
        upper = lower = {};
        fetch();
        return last != 0;
    }

    METHOD bool exhausted() const { return consumed == 8 * u32(top); }

    // Loads enough for `steps` peeks, each followed by consuming at most WINDOW_BITS.
    METHOD void refill(u32 steps) {
        do {
            if (filled + FETCH_WORDS <= consumed / 32 + RING_WORDS) {
                commit();
                fetch();
            }
        } while (filled <= (consumed + steps * WINDOW_BITS) / 32);
    }

    // The ring's first rows are mirrored after its last, so four words never wrap.
    METHOD Window peek() const {
        const u32* word = (const u32*)((const u8*)ring + (consumed & (32 * (RING_WORDS - 1))) * (COLUMNS / 8));
        u32 a = word[0], b = word[COLUMNS], c = word[2 * COLUMNS], d = word[3 * COLUMNS];
        return {append_bits(a, b, consumed), append_bits(b, c, consumed), append_bits(c, d, consumed)};
    }

    METHOD void fetch() {
        int at = top - 4 * int(filled + FETCH_WORDS);
        if (at >= 0 && at + 32 <= int(stream.size)) {
            lower = __ldg((const uint4*)(stream.data + at));
            upper = __ldg((const uint4*)(stream.data + at + 16));
        } else if (at > -32) {  // further down, stale words are as good as any: exhausted() will be false
            lower = load_edge(stream, at);
            upper = load_edge(stream, at + 16);
        }
    }

    METHOD void commit() {
        const u32 words[FETCH_WORDS] = {upper.w, upper.z, upper.y, upper.x, lower.w, lower.z, lower.y, lower.x};
        u32 row = filled % RING_WORDS;
#pragma unroll
        for (u32 i = 0; i < FETCH_WORDS; i++) ring[(row + i) * COLUMNS] = words[i];
#pragma unroll
        for (u32 i = 0; i < RING_MIRROR; i++)
            if (row == 0) ring[(RING_WORDS + i) * COLUMNS] = words[i];
        filled += FETCH_WORDS;
    }
};

// Returns the bytes the description takes, or zero if it is invalid.
DEVICE u32 read_distribution(Bytes source, u32 max_symbols, u32 max_log, Distribution& found) {
    found.log = source.bits(0, 4) + MIN_FSE_LOG;
    if (found.log > max_log) return 0;
    u32 at = 4, symbol = 0, left = 1u << found.log;
    while (left) {
        if (symbol >= max_symbols) return 0;
        u32 width = high_bit(left + 1), half = 1u << width, long_codes = left + 2 - half;
        u32 code = source.bits(at, width + 1), value = code & (half - 1);
        bool is_long = value >= half - long_codes;
        if (is_long && code >= half) value += long_codes;
        at += width + is_long;
        found.counts[symbol++] = short(value) - 1;
        left -= value ? value - 1 : 1;
        for (u32 zeros = value == 1 ? 3 : 0; zeros == 3; at += 2) {
            zeros = source.bits(at, 2);
            if (symbol + zeros > max_symbols) return 0;
            for (u32 i = 0; i < zeros; i++) found.counts[symbol++] = 0;
        }
    }
    found.symbols = symbol;
    return (at + 7) / 8 <= source.size ? (at + 7) / 8 : 0;
}
