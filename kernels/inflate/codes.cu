// Deflate's bit stream and Huffman codes. The format is RFC 1951.

constexpr u32 MAX_CODE_BITS = 15, END_OF_BLOCK = 256;
constexpr u32 LITERAL_CODES = 286, DISTANCE_CODES = 30, LENGTH_CODES = 19;
constexpr u32 FIXED_LITERAL_CODES = 288, FIXED_DISTANCE_CODES = 32;  // the last two of each must not occur
// The longest token: a length and a distance, with their extra bits.
constexpr u32 MAX_TOKEN_BITS = 48;

// A segment of the input in shared memory, whose bits count from the byte that it starts with.
struct Input {
    static constexpr u32 BYTES = 2048;
    u32 words[BYTES / 4 + 3];

    // Bytes past the end are zero.
    METHOD void load(const u8* data, u32 first, u32 end, u32 count) {
        __syncwarp();
#pragma unroll 4
        for (u32 i = lane_id(); i < count; i += WARP) ((u8*)words)[i] = first + i < end ? __ldg(data + first + i) : 0;
        __syncwarp();
    }

    METHOD u32 peek(u32 bit) const { return __funnelshift_r(words[bit / 32], words[bit / 32 + 1], bit); }

    METHOD u32 take(u32& bit, u32 count) const {
        const u32 value = peek(bit) & ((1u << count) - 1);
        bit += count;
        return value;
    }
};

// An entry is `symbol << 4 | length`, or zero where no code starts with the bits.
template <u32 SYMBOLS, u32 TABLE_BITS>
struct HuffmanCode {
    u16 table[1 << TABLE_BITS];  // zero also for codes that are longer than its index
    u16 sorted[SYMBOLS];
    u16 counts[MAX_CODE_BITS + 1];

    METHOD u32 search(u32 bits, u32 most_bits) const {
        for (u32 length = 1, code = 0, index = 0; length <= most_bits; length++, bits >>= 1) {
            code = 2 * code + (bits & 1);  // less the first code of this length
            if (code < counts[length]) return sorted[index + code] << 4 | length;
            code -= counts[length], index += counts[length];
        }
        return 0;
    }

    METHOD u32 entry(u32 bits) const {
        const u32 found = table[bits % (1 << TABLE_BITS)];
        return found ? found : search(bits, MAX_CODE_BITS);
    }

    // By the whole warp. False unless the code is complete, or `may_be_single` and it has one bit or nothing.
    METHOD bool build(const u8* lengths, u32 symbols, bool may_be_single) {
        const u32 length = lane_id();
        const bool has_length = length && length <= MAX_CODE_BITS;
        u32 count = 0;
        for (u32 symbol = 0; has_length && symbol < symbols; symbol++) count += lengths[symbol] == length;
        if (has_length) counts[length] = count;
        u32 at = warp_inclusive_sum(count) - count;
        for (u32 symbol = 0; count && symbol < symbols; symbol++)
            if (lengths[symbol] == length) sorted[at++] = symbol;
        __syncwarp();
        for (u32 bits = lane_id(); bits < 1 << TABLE_BITS; bits += WARP) table[bits] = search(bits, TABLE_BITS);
        __syncwarp();
        const u32 share = warp_sum(has_length ? count << (MAX_CODE_BITS - length) : 0), used = warp_sum(count);
        return share == 1 << MAX_CODE_BITS || (may_be_single && used <= 1 && share == used << (MAX_CODE_BITS - 1));
    }
};

struct BlockCodes {
    HuffmanCode<FIXED_LITERAL_CODES, 10> literals;
    HuffmanCode<FIXED_DISTANCE_CODES, 8> distances;
    u8 lengths[FIXED_LITERAL_CODES + FIXED_DISTANCE_CODES];

    METHOD void build_fixed() {
        for (u32 i = lane_id(); i < sizeof(lengths); i += WARP)
            lengths[i] = i < 144 ? 8 : i < 256 ? 9 : i < 280 ? 7 : i < FIXED_LITERAL_CODES ? 8 : 5;
        __syncwarp();
        literals.build(lengths, FIXED_LITERAL_CODES, false);
        distances.build(lengths + FIXED_LITERAL_CODES, FIXED_DISTANCE_CODES, false);
    }

    // A header takes at most 14 + 3 * 19 + 7 * 316 + 7 bits, after up to 10 of the block's and the byte's.
    static constexpr u32 HEADER_BYTES = 296;

    // Moves `bit` past the header. False if that is invalid.
    METHOD bool read(const Input& input, u32& bit) {
        const u32 literal_codes = 257 + input.take(bit, 5), distance_codes = 1 + input.take(bit, 5);
        const u32 length_codes = 4 + input.take(bit, 4), total = literal_codes + distance_codes;
        if (literal_codes > LITERAL_CODES || distance_codes > DISTANCE_CODES) return false;
        if (const u32 i = lane_id(); i < LENGTH_CODES) {
            // The format's order is 16, 17, 18, 0, and then 8, 7, 9, 6, 10 and so on.
            const u32 symbol = i < 3 ? 16 + i : i == 3 ? 0 : i % 2 ? 9 - i / 2 : 6 + i / 2;
            lengths[symbol] = i < length_codes ? input.peek(bit + 3 * i) & 7 : 0;
        }
        bit += 3 * length_codes;
        __syncwarp();
        if (!distances.build(lengths, LENGTH_CODES, false)) return false;  // it serves for the lengths meanwhile
        for (u32 done = 0, last = 0; done < total;) {
            const u32 entry = distances.entry(input.peek(bit)), symbol = entry >> 4;
            bit += entry & 15;
            u32 count = 1;
            if (symbol < 16) last = symbol;
            else if (symbol == 16) count = 3 + input.take(bit, 2);
            else last = 0, count = symbol == 17 ? 3 + input.take(bit, 3) : 11 + input.take(bit, 7);
            if ((symbol == 16 && !done) || count > total - done) return false;
            for (u32 i = lane_id(); i < count; i += WARP) lengths[done + i] = last;
            done += count;
        }
        __syncwarp();
        return lengths[END_OF_BLOCK] && literals.build(lengths, literal_codes, false) &&
               distances.build(lengths + literal_codes, distance_codes, true);
    }
};
