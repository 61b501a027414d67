// Writes a zstd block's literals section: Huffman-coded in four streams where that is shorter, or else as they are.

// Fewer literals than this do not repay a tree.
constexpr u32 LEAST_CODED_LITERALS = 64;
constexpr u32 MAX_TREE_BYTES = 128, MAX_PLAIN_WEIGHTS = 128;
constexpr u32 LANE_SYMBOLS = 8;

struct HuffmanTables {
    u32 counts[ALPHABET];
    u32 node_counts[2 * ALPHABET];  // the leaves from the rarest on, then the inner nodes in the order of their making
    u16 parents[2 * ALPHABET];
    u8 depths[2 * ALPHABET], sorted[ALPHABET], weights[ALPHABET];
    u16 codes[ALPHABET];  // `code << 4 | length`
    u8 tree[2 * ALPHABET];
    Distribution distribution;
    FseEncoder<MAX_WEIGHT_LOG> weight_encoder;
};

DEVICE void clear(u32* words, u32 count) {
    for (u32 i = lane_id(); i < count; i += WARP) words[i] = 0;
    __syncwarp();
}

// Lists the symbols that occur, the rarest first. Returns how many there are.
DEVICE u32 sort_symbols(HuffmanTables& tables) {
    u32 distinct = 0, *keys = tables.node_counts;
    for (u32 symbol = lane_id(); symbol < ALPHABET; symbol += WARP) {
        const u32 count = tables.counts[symbol], lanes = __ballot_sync(ALL_LANES, count);
        if (count) keys[distinct + __popc(lanes & lanes_below(lane_id()))] = count << 8 | symbol;
        distinct += __popc(lanes);
        tables.weights[symbol] = 0;
    }
    __syncwarp();
    for (u32 i = lane_id(); i < distinct; i += WARP) {
        u32 rank = 0;
        for (u32 other = 0; other < distinct; other++) rank += keys[other] < keys[i];
        tables.sorted[rank] = keys[i];
    }
    __syncwarp();
    return distinct;
}

// Huffman's method, with no count below `floor`. Returns the longest code's length.
DEVICE u32 build_tree(HuffmanTables& tables, u32 leaves, u32 floor) {
    u32* counts = tables.node_counts;
    const u32 root = 2 * leaves - 2;
    for (u32 leaf = 0; leaf < leaves; leaf++) counts[leaf] = max(tables.counts[tables.sorted[leaf]], floor);
    for (u32 made = leaves, leaf = 0, inner = leaves; made <= root; made++) {
        u32 sum = 0;
        for (u32 side = 0; side < 2; side++) {
            const u32 child = leaf < leaves && (inner == made || counts[leaf] <= counts[inner]) ? leaf++ : inner++;
            sum += counts[child], tables.parents[child] = made;
        }
        counts[made] = sum;
    }
    tables.depths[root] = 0;
    for (u32 node = root; node--;) tables.depths[node] = tables.depths[tables.parents[node]] + 1;
    return tables.depths[0];
}

// Gives each symbol its weight and code, in the decoder's order. Returns the bits of all the literals.
DEVICE u32 assign_codes(HuffmanTables& tables, u32 leaves, u32 total) {
    u32 log = NONE, bits = 0, starts[MAX_HUFFMAN_LOG + 2] = {};
    // Raising the rarest counts flattens the tree, until it is no deeper than the format allows.
    for (u32 floor = total >> MAX_HUFFMAN_LOG; log > MAX_HUFFMAN_LOG; floor += floor / 3 + 1)
        log = build_tree(tables, leaves, floor);
    for (u32 leaf = 0; leaf < leaves; leaf++) {
        const u32 symbol = tables.sorted[leaf], weight = log + 1 - tables.depths[leaf];
        tables.weights[symbol] = weight;
        starts[weight + 1] += 1u << (weight - 1);
        bits += tables.counts[symbol] * tables.depths[leaf];
    }
    for (u32 weight = 1; weight < log; weight++) starts[weight + 1] += starts[weight];
    for (u32 symbol = 0; symbol < ALPHABET; symbol++)
        if (const u32 weight = tables.weights[symbol]) {
            tables.codes[symbol] = starts[weight] >> (weight - 1) << 4 | (log + 1 - weight);
            starts[weight] += 1u << (weight - 1);
        }
    return bits;
}

// Two FSE states take the weights in turn. Returns the bytes, or NONE if all the weights are the same.
DEVICE u32 write_coded_weights(HuffmanTables& tables, u32 count) {
    const u8* weights = tables.weights;
    u32 counts[MAX_HUFFMAN_LOG + 1] = {};
    for (u32 i = 0; i < count; i++) counts[weights[i]]++;
    if (counts[weights[0]] == count) return NONE;
    LaneBits out = {tables.tree + 1, 0};
    normalise(counts, MAX_HUFFMAN_LOG + 1, MAX_WEIGHT_LOG, tables.distribution);
    write_distribution(tables.distribution, out);
    auto& encoder = tables.weight_encoder;
    encoder.build(tables.distribution);
    u32 later = encoder.start(weights[count - 1]), earlier = encoder.start(weights[count - 2]);
    for (u32 i = count - 2; i--;) {
        u32 state = later;
        const u32 width = encoder.advance(state, weights[i]);
        out.put(low_bits(later, width), width);
        later = earlier, earlier = state;
    }
    out.put(low_bits(later, encoder.log), encoder.log);
    out.put(low_bits(earlier, encoder.log), encoder.log);
    out.put(1, 1);
    return out.bytes();
}

// Returns the bytes of the tree's description, or zero if the format has none for it. The last weight is implied.
DEVICE u32 describe_tree(HuffmanTables& tables) {
    u32 count = ALPHABET - 1;
    while (!tables.weights[count]) count--;
    const u32 coded = write_coded_weights(tables, count), plain = count <= MAX_PLAIN_WEIGHTS ? (count + 1) / 2 : NONE;
    if (coded < min(plain, MAX_TREE_BYTES)) return 1 + (tables.tree[0] = coded);
    if (plain == NONE) return 0;
    tables.tree[0] = 127 + count, tables.weights[count] = 0;
    for (u32 i = 0; i < plain; i++) tables.tree[1 + i] = tables.weights[2 * i] << 4 | tables.weights[2 * i + 1];
    return 1 + plain;
}

// The decoder reads a stream backwards, so the last literal goes first.
DEVICE void write_stream(const HuffmanTables& tables, const u8* literals, u32 count, WarpBits& out) {
    for (u32 done = 0; done < count; done += LANE_SYMBOLS * WARP) {
        u64 halves[2] = {};
        u32 widths[2] = {};
#pragma unroll
        for (u32 i = 0; i < LANE_SYMBOLS; i++) {
            const u32 back = done + LANE_SYMBOLS * lane_id() + i, half = 2 * i / LANE_SYMBOLS;
            const u32 code = back < count ? tables.codes[literals[count - 1 - back]] : 0;
            halves[half] |= u64(code >> 4) << widths[half];
            widths[half] += code & 15;
        }
        const u32 at = out.reserve(widths[0] + widths[1]);
        out.place(at, halves[0]);
        out.place(at + widths[0], halves[1]);
        out.flush();
    }
    out.put_end_mark();
}

DEVICE void put_little_endian(u8* out, u64 value, u32 bytes) {
    if (lane_id() < bytes) out[lane_id()] = value >> 8 * lane_id();
}

// `out` has room for it, since it is shorter than the literals.
DEVICE void write_coded_literals(const HuffmanTables& tables, u32 tree_bytes, const u8* literals, u32 count,
                                 WarpBits& out) {
    const u32 format = 1 + (count >= 1 << 10) + (count >= 1 << 14), header_bytes = 2 + format;
    const u32 header_at = out.size, share = (count + STREAMS - 1) / STREAMS;
    out.size += header_bytes;
    out.put_bytes(tables.tree, tree_bytes);
    const u32 jumps_at = out.size;
    out.size += JUMP_TABLE;
    for (u32 stream = 0; stream < STREAMS; stream++) {
        const u32 before = out.size;
        write_stream(tables, literals + stream * share, min(share, count - stream * share), out);
        if (stream + 1 < STREAMS) put_little_endian(out.out + jumps_at + 2 * stream, out.size - before, 2);
    }
    const u64 sizes = count | u64(out.size - header_at - header_bytes) << (6 + 4 * format);
    put_little_endian(out.out + header_at, COMPRESSED | format << 2 | sizes << 4, header_bytes);
}

DEVICE void write_plain_literals(Coding coding, const u8* literals, u32 count, WarpBits& out) {
    if (count < 1 << 5) out.put(coding | count << 3, 8);
    else if (count < 1 << 12) out.put(coding | 1 << 2 | count << 4, 16);
    else out.put(coding | 3 << 2 | count << 4, 24);
    out.put_bytes(literals, coding == RLE ? 1 : count);
}

DEVICE void write_literals(HuffmanTables& tables, const u8* literals, u32 count, WarpBits& out) {
    if (count < LEAST_CODED_LITERALS) return write_plain_literals(RAW, literals, count, out);
    clear(tables.counts, ALPHABET);
#pragma unroll 4
    for (u32 i = lane_id(); i < count; i += WARP) atomicAdd(tables.counts + literals[i], 1);
    __syncwarp();
    const u32 distinct = sort_symbols(tables);
    if (distinct == 1) return write_plain_literals(RLE, literals, count, out);
    u32 tree_bytes = 0;
    if (lane_id() == 0) {
        constexpr u32 FRAMING_BYTES = 5 + JUMP_TABLE + STREAMS;  // the header, and an end mark for each stream
        const u32 bits = assign_codes(tables, distinct, count);
        tree_bytes = describe_tree(tables);
        if (FRAMING_BYTES + tree_bytes + bits / 8 >= count) tree_bytes = 0;
    }
    __syncwarp();
    tree_bytes = __shfl_sync(ALL_LANES, tree_bytes, 0);
    if (tree_bytes) write_coded_literals(tables, tree_bytes, literals, count, out);
    else write_plain_literals(RAW, literals, count, out);
}
