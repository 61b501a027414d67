// Inflates a deflate stream with one warp.
//
// Only the first token's position is known, but a Huffman decoder that starts at a wrong bit soon falls into step.
// So each lane decodes a share of the bits from a guessed start, and again from where its neighbour really ended,
// until all agree. The warp then copies those tokens' bytes, with a lane for each byte.

// A token is `length << 16 | distance`, or `1 << 16 | LITERAL | byte`. Distances are stored less one.
constexpr u32 LITERAL = 1 << 15;
// A lane's share is sized to hold the first many tokens, and it has room for the second many. Odd, for the banks.
constexpr u32 USUAL_TOKENS = 26, LANE_TOKENS = 41;
constexpr u32 MAX_SHARE_WORDS = 15;
constexpr u32 COPY_ROWS = 4, COPY_BYTES = COPY_ROWS * WARP;
static_assert(WARP * 4 * MAX_SHARE_WORDS + 16 <= Input::BYTES);

enum Ending { SHARE_ENDED, LANE_FULL, BLOCK_ENDED, INVALID };

struct InflateMemory {
    Input input;
    BlockCodes codes;
    u32 tokens[WARP][LANE_TOKENS];
    u16 cells[COPY_BYTES];  // LITERAL and a byte, or the cell that has it
};

// The first lane whose `through`, which rises, is past `position`; the last lane if none is.
DEVICE u32 lane_holding(u32 through, u32 position) {
    u32 lane = 0;
#pragma unroll
    for (u32 step = WARP / 2; step; step /= 2)
        if (__shfl_sync(ALL_LANES, through, lane + step - 1) <= position) lane += step;
    return lane;
}

struct Share { u32 end, count, ending; };

// Decodes the tokens that start from `bit` to before `limit`.
DEVICE Share decode_share(const Input& input, const BlockCodes& codes, u32 bit, u32 limit, u32* tokens) {
    u32 count = 0;
    for (; bit < limit; count++) {
        if (count == LANE_TOKENS) return {bit, count, LANE_FULL};
        u32 bits = input.peek(bit), entry = codes.literals.entry(bits), symbol = entry >> 4;
        if (!entry || symbol >= LITERAL_CODES) return {bit, count, INVALID};
        bit += entry & 15;
        if (symbol == END_OF_BLOCK) return {bit, count, BLOCK_ENDED};
        u32 token = 1 << 16 | LITERAL | symbol;
        if (symbol > END_OF_BLOCK) {
            // Each four length codes, and each two distance codes, have one extra bit more than those before.
            u32 code = symbol - END_OF_BLOCK - 1, extra = code < 8 || code == 28 ? 0 : code / 4 - 1;
            u32 length = code == 28 ? 255 : code < 8 ? code : (4 + code % 4) << extra;
            length += 3 + (bits >> (entry & 15) & ((1u << extra) - 1));
            bit += extra;
            bits = input.peek(bit), entry = codes.distances.entry(bits), code = entry >> 4;
            if (!entry || code >= DISTANCE_CODES) return {bit, count, INVALID};
            extra = code < 4 ? 0 : code / 2 - 1;
            token = length << 16 | (code < 4 ? code : (2 + code % 2) << extra);
            token += bits >> (entry & 15) & ((1u << extra) - 1);
            bit += (entry & 15) + extra;
        }
        tokens[count] = token;
    }
    return {bit, count, SHARE_ENDED};
}

// Every lane has the same state. Methods return false if the stream is invalid, or passes a limit.
struct Inflater {
    InflateMemory& memory;
    const u8* data;
    u32 size;
    u8* out;
    u32 capacity;
    u32 blocks_left;
    u32 at, bit;  // the next input: a byte, and a bit of it
    u32 written, floor;  // matches may not reach before `floor`
    u32 share_words;

    METHOD bool advance_to(u32 position) {
        at += position / 8, bit = position % 8;
        return at + (bit != 0) <= size;
    }

    METHOD void skip_to_byte() { at += bit != 0, bit = 0; }

    METHOD bool inflate() {
        floor = written, share_words = 9;
        for (bool is_last = false; !is_last;) {
            if (!blocks_left--) return false;
            memory.input.load(data, at, size, BlockCodes::HEADER_BYTES);
            u32 position = bit;
            is_last = memory.input.take(position, 1);
            const u32 kind = memory.input.take(position, 2);
            if (kind == 1) memory.codes.build_fixed();
            if (kind == 3 || (kind == 2 && !memory.codes.read(memory.input, position))) return false;
            if (!advance_to(position) || !(kind ? decode_block() : copy_stored_block())) return false;
        }
        skip_to_byte();
        return true;
    }

    METHOD bool copy_stored_block() {
        skip_to_byte();
        if (size - at < 4) return false;
        const u32 header = little_endian_word(data + at), count = header & 0xffff;
        at += 4;
        if (header >> 16 != (count ^ 0xffff) || count > size - at || count > capacity - written) return false;
#pragma unroll 8
        for (u32 i = lane_id(); i < count; i += WARP) out[written + i] = __ldg(data + at + i);
        __syncwarp();
        at += count, written += count;
        return true;
    }

    METHOD bool decode_block() {
        for (;;) {
            u32 last;
            const Share share = decode_shares(last);
            const u32 count = lane_id() <= last ? share.count : 0, through = warp_inclusive_sum(count);
            const u32 total = __shfl_sync(ALL_LANES, through, last), end = __shfl_sync(ALL_LANES, share.end, last);
            const u32 ending = __shfl_sync(ALL_LANES, share.ending, last);
            if (ending == INVALID || !advance_to(end)) return false;
            __syncwarp();
            for (u32 first = 0; first < total; first += WARP) {
                const u32 number = first + lane_id(), lane = lane_holding(through, number);
                const u32 before = __shfl_sync(ALL_LANES, through - count, lane);
                if (!copy_tokens(number < total ? memory.tokens[lane][number - before] : LITERAL)) return false;
            }
            if (ending == BLOCK_ENDED) return true;
            share_words = min(end * USUAL_TOKENS / total / 32 | 1, MAX_SHARE_WORDS);
        }
    }

    // The shares of the lanes up to `last` follow each other.
    METHOD Share decode_shares(u32& last) {
        const u32 share_bits = 32 * share_words, limit = (lane_id() + 1) * share_bits;
        memory.input.load(data, at, size, (WARP * share_bits + MAX_TOKEN_BITS) / 8 + 8);
        u32 start = lane_id() ? limit - share_bits : bit;
        Share share;
        // Each turn settles at least one more lane.
        for (bool has_moved = true;;) {
            if (has_moved) share = decode_share(memory.input, memory.codes, start, limit, memory.tokens[lane_id()]);
            const u32 stops = __ballot_sync(ALL_LANES, share.ending != SHARE_ENDED);
            const u32 neighbours_end = __shfl_up_sync(ALL_LANES, share.end, 1);
            has_moved = lane_id() && !(stops >> (lane_id() - 1) & 1) && neighbours_end != start;
            if (has_moved) start = neighbours_end;
            last = stops ? __ffs(stops) - 1 : WARP - 1;
            if (!(__ballot_sync(ALL_LANES, has_moved) & lanes_below(last + 1))) return share;
        }
    }

    // A token from each lane; a literal of length zero is none.
    METHOD bool copy_tokens(u32 token) {
        const u32 length = token >> 16, through = warp_inclusive_sum(length), start = through - length;
        const u32 total = __shfl_sync(ALL_LANES, through, WARP - 1);
        const bool reaches_too_far = !(token & LITERAL) && (token & 0xffff) >= written - floor + start;
        if (__any_sync(ALL_LANES, reaches_too_far) || total > capacity - written) return false;
        u8* const target = out + written;
        for (u32 first = 0; first < total; first += COPY_BYTES)
            copy_rows(target, first, total, through, start << 16 | (token & 0xffff));
        written += total;
        return true;
    }

    // `placed` is the lane's token, with its start in place of its length.
    METHOD void copy_rows(u8* target, u32 first, u32 total, u32 through, u32 placed) {
        u32 cells[COPY_ROWS];
#pragma unroll
        for (u32 row = 0; row < COPY_ROWS; row++) {
            const u32 position = first + row * WARP + lane_id();
            const u32 token = __shfl_sync(ALL_LANES, placed, lane_holding(through, position));
            cells[row] = position < total ? token & 0xffff : LITERAL;
            if (cells[row] & LITERAL) continue;
            // A match that overlaps itself repeats the bytes before its start.
            const u32 distance = cells[row] + 1, start = token >> 16, within = position - start;
            const int source = start - distance + (within < distance ? within : within % distance);
            cells[row] = source < int(first) ? LITERAL | target[source] : source - first;
        }
#pragma unroll
        for (u32 row = 0; row < COPY_ROWS; row++) memory.cells[row * WARP + lane_id()] = cells[row];
        __syncwarp();
#pragma unroll
        for (u32 row = 0; row < COPY_ROWS; row++) {
            while (!(cells[row] & LITERAL)) cells[row] = memory.cells[cells[row]];
            if (const u32 position = first + row * WARP + lane_id(); position < total) target[position] = cells[row];
        }
        __syncwarp();
    }
};
