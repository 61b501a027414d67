// Writers of bit streams, and the FSE encoder that zstd uses for sequences and for Huffman weights.

// For one lane. The last byte is always written, so the stream is whole after each call.
struct LaneBits {
    u8* out;
    u32 count;

    // At most 16 bits.
    METHOD void put(u32 value, u32 width) {
        const u32 used = count % 8, bits = (used ? out[count / 8] : 0) | value << used;
        for (u32 i = 0; 8 * i < used + width; i++) out[count / 8 + i] = bits >> 8 * i;
        count += width;
    }

    METHOD u32 bytes() const { return (count + 7) / 8; }
};

// A lane adds at most 96 bits at a time, and `place` may touch two words after its first.
constexpr u32 STAGED_WORDS = 3 * WARP + 3;

// For a warp, whose lanes add their bits in the order of the lanes. Bytes past `room` are counted and not written.
struct WarpBits {
    u8* out;
    u32 room, size;
    u32* staged;  // shared, and zero but for the bits that do not yet fill a byte
    u32 pending;

    // Room for this lane's bits; returns where they start.
    METHOD u32 reserve(u32 width) {
        const u32 through = warp_inclusive_sum(width), at = pending + through - width;
        pending += __shfl_sync(ALL_LANES, through, WARP - 1);
        return at;
    }

    METHOD void place(u32 at, u64 bits) {
        const u32 low = bits, high = bits >> 32, shift = at % 32;
        const u32 words[3] = {low << shift, __funnelshift_l(low, high, shift), __funnelshift_l(high, 0, shift)};
#pragma unroll
        for (u32 i = 0; i < 3; i++)
            if (words[i]) atomicOr(staged + at / 32 + i, words[i]);
    }

    METHOD void flush() {
        __syncwarp();
        const u8* bytes = (const u8*)staged;
        const u32 whole = pending / 8, rest = bytes[whole];
        for (u32 i = lane_id(); i < whole && size + i < room; i += WARP) out[size + i] = bytes[i];
        __syncwarp();
        for (u32 i = lane_id(); i <= whole / 4; i += WARP) staged[i] = i ? 0 : rest;
        __syncwarp();
        size += whole, pending %= 8;
    }

    // The first lane's bits. Whole bytes keep the stream aligned, for headers.
    METHOD void put(u64 bits, u32 width) {
        if (lane_id() == 0) place(pending, bits);
        pending += width;
        flush();
    }

    METHOD void put_end_mark() { put(1, 8 - pending); }

    METHOD void put_bytes(const u8* bytes, u32 count) {
        for (u32 i = lane_id(); i < count && size + i < room; i += WARP) out[size + i] = bytes[i];
        size += count;
    }
};

// Scales the counts of at least two symbols to a table. Each symbol that occurs keeps a state.
DEVICE void normalise(const u32* counts, u32 symbols, u32 max_log, Distribution& found) {
    u32 total = 0, distinct = 0;
    for (u32 symbol = 0; symbol < symbols; symbol++)
        if (counts[symbol]) total += counts[symbol], distinct++, found.symbols = symbol + 1;
    found.log = min(max(max(high_bit(total) - 1, high_bit(distinct) + 1), MIN_FSE_LOG), max_log);
    int left = 1 << found.log;
    for (u32 symbol = 0; symbol < found.symbols; symbol++) {
        const u32 share = ((counts[symbol] << found.log) + total / 2) / total;
        left -= found.counts[symbol] = counts[symbol] ? max(share, 1u) : 0;
    }
    while (left) {
        u32 largest = 0;
        for (u32 symbol = 1; symbol < found.symbols; symbol++)
            if (found.counts[symbol] > found.counts[largest]) largest = symbol;
        const int change = max(left, -max(found.counts[largest] / 8, 1));
        found.counts[largest] += change, left -= change;
    }
}

// The inverse of `read_distribution`.
DEVICE void write_distribution(const Distribution& distribution, LaneBits& out) {
    out.put(distribution.log - MIN_FSE_LOG, 4);
    for (u32 symbol = 0, left = 1u << distribution.log; left;) {
        const u32 width = high_bit(left + 1), half = 1u << width, long_codes = left + 2 - half;
        const u32 count = distribution.counts[symbol++], value = count + 1;
        out.put(value < half ? value : value + half - long_codes, width + (value >= half - long_codes));
        left -= count;
        for (u32 zeros = count ? 0 : 3; zeros == 3; out.put(zeros, 2))
            for (zeros = 0; zeros < 3 && !distribution.counts[symbol]; zeros++) symbol++;
    }
    out.count = 8 * out.bytes();
}

// The decoder's table, inverted. Symbols are encoded from the last to the first.
template <u32 MAX_LOG>
struct FseEncoder {
    u32 log;
    u16 counts[SYMBOL_MASK + 1];
    short firsts[SYMBOL_MASK + 1];  // a symbol's states are at this plus its prefixes
    u16 states[1 << MAX_LOG], entries[1 << MAX_LOG];

    // Uses up the distribution.
    METHOD void build(Distribution& distribution) {
        log = distribution.log;
        for (u32 symbol = 0, before = 0; symbol < distribution.symbols; symbol++) {
            counts[symbol] = distribution.counts[symbol] < 0 ? 1 : distribution.counts[symbol];
            firsts[symbol] = before - counts[symbol];
            before += counts[symbol];
        }
        build_fse_table<1>(distribution, entries);
        for (u32 at = 0; at < 1u << log; at++)
            states[firsts[entries[at] & SYMBOL_MASK] + (entries[at] >> SYMBOL_BITS)] = at + (1u << log);
    }

    // The symbol's state that takes the most bits to leave, by which a decoder finds the end of the weights.
    METHOD u32 start(u32 symbol) const { return states[firsts[symbol] + counts[symbol]]; }

    // Returns how many of the old state's low bits are to be written.
    METHOD u32 advance(u32& state, u32 symbol) const {
        const u32 count = counts[symbol], most = log - high_bit(count), width = most - (state >> most < count);
        state = states[firsts[symbol] + int(state >> width)];
        return width;
    }
};

DEVICE u32 low_bits(u32 value, u32 width) { return value & ((1u << width) - 1); }
