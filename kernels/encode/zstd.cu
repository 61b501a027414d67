// Writes each segment as one zstd block, after the frame's header if it is a stream's first.
//
// Blocks do not wait for each other. One may copy from the bytes before it, but it repeats no table and no offset of
// an earlier block. Its target has room for the headers and the segment, and its scratch for twice the segment.

constexpr u32 FRAME_HEADER_BYTES = 10;
// A frame's header gives a window of 128 KiB, and the frame's size in four bytes.
constexpr u32 FRAME_DESCRIPTOR = 0x80, WINDOW_DESCRIPTOR = (17 - 10) << 3;
// Of the bytes before a block, as many are entered in its history as that can remember.
constexpr u32 LEAD_BYTES = 2 << SHORT_HASH_LOG;

// Costs are in sixteenths of a bit. A sequence takes about this much beyond its offset's extra bits.
constexpr u32 BIT = 16, SEQUENCE_COST = 6 * BIT;

static_assert(SEGMENT_BYTES <= MAX_BLOCK && SEGMENT_HEADER_BYTES == FRAME_HEADER_BYTES + BLOCK_HEADER);
static_assert(sizeof(Sequence) <= 2 * SHORTEST_MATCH);

// In sixteenths, with straight lines between the powers of two.
DEVICE u32 rough_log(u32 value) { return BIT * high_bit(value) + low_bits(value << 4 >> high_bit(value), 4); }

// What a literal will take, from the entropy of a sample. In noisy data, a short match takes more than its literals.
DEVICE u32 estimate_literal_cost(const u8* data, u32 size, u32* counts) {
    constexpr u32 SAMPLES = 512;
    clear(counts, ALPHABET);
    const u32 words = size / 8, step = max(words / SAMPLES, 1u) | 1;
    for (u32 word = lane_id() * step; word < words; word += WARP * step) {
        const u64 bytes = load_eight(data + 8 * word);
        for (u32 i = 0; i < 8; i++) atomicAdd(counts + u8(bytes >> 8 * i), 1);
    }
    __syncwarp();
    u32 total = 0, weighted = 0;
    for (u32 symbol = lane_id(); symbol < ALPHABET; symbol += WARP)
        if (const u32 count = counts[symbol]) total += count, weighted += count * rough_log(count);
    total = max(warp_sum(total), 1u);
    const u32 entropy = rough_log(total) - warp_sum(weighted) / total;
    __syncwarp();
    return max(entropy, 2 * BIT);
}

// Literals fill the scratch from its start, and sequences from its end.
struct BlockParts {
    const u8* data;
    u8* literals;
    Sequence* sequences_end;
    u32 literal_cost, literal_count, sequence_count;
    u32 first, second, third;  // the repeat offsets; zero until this block has set them

    METHOD int gain(u32 length, u32 distance, bool is_repeat) const {
        return int(length * literal_cost) - int(SEQUENCE_COST + (is_repeat ? 0 : BIT * high_bit(distance + 3)));
    }

    // The inverse of the decoder's `update_repeats`.
    METHOD u32 offset_value(u32 distance, bool has_literals) {
        if (distance == first && has_literals) return 1;
        const u32 value = distance == second ? 1 + has_literals : distance == third ? 2 + has_literals : distance + 3;
        if (distance != second) third = second;
        second = first, first = distance;
        return value;
    }

    METHOD void add(bool taken, u32 literals_at, u32 count, Match match) {
        const u32 lanes = __ballot_sync(ALL_LANES, taken), through = warp_inclusive_sum(count);
        const u32 with_literals = __ballot_sync(ALL_LANES, count);
        u32 own_value = 0;
        for (u32 left = lanes; left; left &= left - 1) {
            const u32 lane = __ffs(left) - 1;
            const u32 value = offset_value(__shfl_sync(ALL_LANES, match.distance, lane), with_literals >> lane & 1);
            if (lane == lane_id()) own_value = value;
        }
        const u32 number = sequence_count + __popc(lanes & lanes_below(lane_id()));
        if (taken) *(sequences_end - 1 - number) = Sequence::of(count, own_value, match.length);
        copy_literals(data, literals_at, literals, literal_count + through - count, count);
        literal_count += __shfl_sync(ALL_LANES, through, WARP - 1);
        sequence_count += __popc(lanes);
    }
};

// The stages follow each other, so they share their memory.
union EncoderTables {
    History history;
    HuffmanTables huffman;
    SequenceTables sequences;
};

DEVICE BlockParts split_block(EncoderTables& tables, const u8* data, u32 begin, u32 end, u8* scratch) {
    const u32 size = end - begin, cost = estimate_literal_cost(data + begin, size, tables.huffman.counts);
    BlockParts parts = {data, scratch, (Sequence*)scratch + (size + 3) / 4, cost};
    const u32 starts_end = end - min(size, SHORTEST_MATCH - 1);
    MatchFinder<BlockParts> finder = {data, starts_end, end, tables.history, parts};
    const u32 rest = finder.run(begin, min(begin, LEAD_BYTES));
    parts.add(false, rest, lane_id() ? 0 : end - rest, Match{});
    __syncwarp();
    return parts;
}

KERNEL(WARP) encode_zstd(const Segments job) {
    __shared__ EncoderTables tables;
    __shared__ u32 staged[STAGED_WORDS];
    const u8* data = job.streams[blockIdx.x];
    const u32 stream_size = job.stream_sizes[blockIdx.x], begin = job.begins[blockIdx.x];
    const u32 size = min(stream_size - begin, SEGMENT_BYTES), header_at = begin ? 0 : FRAME_HEADER_BYTES;
    u8* target = job.targets[blockIdx.x];
    if (!begin) {
        put_little_endian(target, FRAME_MAGIC | u64(FRAME_DESCRIPTOR | WINDOW_DESCRIPTOR << 8) << 32, 6);
        put_little_endian(target + 6, stream_size, 4);
    }
    const BlockParts parts = split_block(tables, data, begin, begin + size, job.scratches[blockIdx.x]);
    clear(staged, STAGED_WORDS);
    WarpBits out = {target + header_at + BLOCK_HEADER, size, 0, staged, 0};
    write_literals(tables.huffman, parts.literals, parts.literal_count, out);
    __syncwarp();
    write_sequences(tables.sequences, parts.sequences_end, parts.sequence_count, out);
    const Coding coding = out.size < size ? COMPRESSED : RAW;
    if (coding == RAW) {
        out.size = 0;
        out.put_bytes(data + begin, size);
    }
    const bool is_last = begin + size == stream_size;
    put_little_endian(target + header_at, is_last | coding << 1 | out.size << 3, BLOCK_HEADER);
    if (lane_id() == 0) job.written[blockIdx.x] = header_at + BLOCK_HEADER + out.size;
}
