// Writes each stream as one LZ4 block. Its target has room for the format's worst case.

constexpr u32 TOKEN_LENGTH = 15;  // a length from here on has further bytes

DEVICE u32 further_bytes(u32 length) { return length < TOKEN_LENGTH ? 0 : (length - TOKEN_LENGTH) / 255 + 1; }

DEVICE u8* put_further_bytes(u8* out, u32 length) {
    if (length < TOKEN_LENGTH) return out;
    for (length -= TOKEN_LENGTH; length >= 255; length -= 255) *out++ = 255;
    *out++ = length;
    return out;
}

struct Lz4Block {
    const u8* data;
    u8* out;
    u32 size;

    METHOD int gain(u32 length, u32, bool) const { return length - 3; }

    // The last sequence has no match.
    METHOD void add(bool taken, u32 literals_at, u32 literal_count, Match match) {
        const u32 excess = match.length ? match.length - LZ4_MIN_MATCH : 0, head = 1 + further_bytes(literal_count);
        const u32 bytes = taken ? head + literal_count + (match.length ? 2 + further_bytes(excess) : 0) : 0;
        const u32 through = warp_inclusive_sum(bytes), at = size + through - bytes;
        size += __shfl_sync(ALL_LANES, through, WARP - 1);
        if (taken) {
            out[at] = min(literal_count, TOKEN_LENGTH) << 4 | min(excess, TOKEN_LENGTH);
            u8* tail = put_further_bytes(out + at + 1, literal_count) + literal_count;
            if (match.length) {
                tail[0] = match.distance, tail[1] = match.distance >> 8;
                put_further_bytes(tail + 2, excess);
            }
        }
        copy_literals(data, literals_at, out, at + head, literal_count);
    }
};

KERNEL(WARP) encode_lz4(const Segments job) {
    __shared__ History history;
    const u8* data = job.streams[blockIdx.x];
    const u32 size = job.stream_sizes[blockIdx.x];
    Lz4Block block = {data, job.targets[blockIdx.x], 0};
    u32 rest = 0;
    if (size > LZ4_LAST_MATCH)
        rest = MatchFinder<Lz4Block>{data, size - LZ4_LAST_MATCH, size - LZ4_LAST_LITERALS, history, block}.run(0, 0);
    const bool is_first = lane_id() == 0;
    block.add(is_first, rest, is_first ? size - rest : 0, Match{});
    if (is_first) job.written[blockIdx.x] = block.size;
}
