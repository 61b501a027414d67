// Byte and bit shuffles in both directions, as Blosc 1 does them. A shuffled block is a plane for each byte
// of the item; under the bit shuffle each plane is in turn eight strips, one for each bit. A thread moves a
// group of eight items, which is eight bytes of each plane, so neighbouring threads touch neighbouring bytes
// on both sides. Bytes after a block's last whole item stay where they are.

constexpr u32 GROUP = 8;

struct Shuffling {
    Step step;
    const ShuffleLayout* layouts;
    u64 layout_stride;  // zero if all rows share one layout
};

// Transposes an 8 x 8 matrix of bits.
DEVICE u64 transpose_bits(u64 bits) {
    u64 moved = (bits ^ bits >> 7) & 0x00AA00AA00AA00AA;
    bits ^= moved ^ moved << 7;
    moved = (bits ^ bits >> 14) & 0x0000CCCC0000CCCC;
    bits ^= moved ^ moved << 14;
    moved = (bits ^ bits >> 28) & 0x00000000F0F0F0F0;
    return bits ^ moved ^ moved << 28;
}

// One group's bytes in the planes of its block.
struct Planes {
    u8* first;
    u64 plane_bytes;
    u64 step;  // from one of its eight bytes in a plane to the next
    bool bitwise;

    // Byte `plane` of each of the eight items.
    METHOD u64 load(u32 plane) const {
        const u8* at = first + plane * plane_bytes;
        if (!bitwise && u64(at) % 8 == 0) return __ldg((const u64*)at);
        u64 word = 0;
#pragma unroll
        for (u32 i = 0; i < GROUP; i++) word |= u64(__ldg(at + i * step)) << 8 * i;
        return bitwise ? transpose_bits(word) : word;
    }

    METHOD void store(u32 plane, u64 word) const {
        u8* at = first + plane * plane_bytes;
        if (!bitwise && u64(at) % 8 == 0) return void(*(u64*)at = word);
        if (bitwise) word = transpose_bits(word);
#pragma unroll
        for (u32 i = 0; i < GROUP; i++) at[i * step] = word >> 8 * i;
    }
};

// Takes the bytes of `from`, a matrix with COLUMNS columns, column by column. It unrolls to byte permutes.
template <u32 COLUMNS, u32 WORDS>
DEVICE void transpose_bytes(const u32 (&from)[WORDS], u32 (&to)[WORDS]) {
    constexpr u32 LINES = 4 * WORDS / COLUMNS;
#pragma unroll
    for (u32 word = 0; word < WORDS; word++) {
        u32 at[4];
#pragma unroll
        for (u32 i = 0; i < 4; i++) at[i] = (4 * word + i) % LINES * COLUMNS + (4 * word + i) / LINES;
        u32 low = __byte_perm(from[at[0] / 4], from[at[1] / 4], at[0] % 4 | (4 + at[1] % 4) << 4);
        u32 high = __byte_perm(from[at[2] / 4], from[at[3] / 4], at[2] % 4 | (4 + at[3] % 4) << 4);
        to[word] = __byte_perm(low, high, 0x5410);
    }
}

// A group in registers. `items` is aligned to 16 bytes, or to 8 for items of one byte.
template <u32 ITEM>
DEVICE void unshuffle_aligned(const Planes& planes, u8* items) {
    u32 planar[2 * ITEM], plain[2 * ITEM];
#pragma unroll
    for (u32 plane = 0; plane < ITEM; plane++) {
        u64 word = planes.load(plane);
        planar[2 * plane] = word, planar[2 * plane + 1] = word >> 32;
    }
    transpose_bytes<GROUP>(planar, plain);
    if constexpr (ITEM == 1) {
        *(uint2*)items = {plain[0], plain[1]};
    } else {
#pragma unroll
        for (u32 i = 0; i < 2 * ITEM; i += 4)
            ((uint4*)items)[i / 4] = {plain[i], plain[i + 1], plain[i + 2], plain[i + 3]};
    }
}

template <u32 ITEM>
DEVICE void shuffle_aligned(const Planes& planes, const u8* items) {
    u32 planar[2 * ITEM], plain[2 * ITEM];
#pragma unroll
    for (u32 i = 0; i < ITEM; i++) {
        u64 word = __ldg((const u64*)items + i);
        plain[2 * i] = word, plain[2 * i + 1] = word >> 32;
    }
    transpose_bytes<ITEM>(plain, planar);
#pragma unroll
    for (u32 plane = 0; plane < ITEM; plane++)
        planes.store(plane, planar[2 * plane] | u64(planar[2 * plane + 1]) << 32);
}

template <bool FORWARD, u32 ITEM>
DEVICE void move_aligned(const Planes& planes, u8* items) {
    FORWARD ? shuffle_aligned<ITEM>(planes, items) : unshuffle_aligned<ITEM>(planes, items);
}

template <bool FORWARD>
DEVICE void move_group(const Planes& planes, u8* items, u32 item_bytes) {
    if (item_bytes == 1 && u64(items) % 8 == 0) return move_aligned<FORWARD, 1>(planes, items);
    if (u64(items) % 16 == 0) {
        if (item_bytes == 2) return move_aligned<FORWARD, 2>(planes, items);
        if (item_bytes == 4) return move_aligned<FORWARD, 4>(planes, items);
        if (item_bytes == 8) return move_aligned<FORWARD, 8>(planes, items);
    }
    for (u32 plane = 0; plane < item_bytes; plane++) {
        u64 word = FORWARD ? 0 : planes.load(plane);
#pragma unroll
        for (u32 i = 0; i < GROUP; i++) {
            if (FORWARD) word |= u64(items[i * item_bytes + plane]) << 8 * i;
            else items[i * item_bytes + plane] = word >> 8 * i;
        }
        if (FORWARD) planes.store(plane, word);
    }
}

struct BlockShape {
    u64 bytes, items;

    // At least one, which also takes the bytes after the last item.
    METHOD u32 groups() const { return max(u32((items + GROUP - 1) / GROUP), 1u); }
};

DEVICE BlockShape block_shape(u64 bytes, u32 item_bytes) { return {bytes, bytes / item_bytes}; }

template <bool FORWARD>
DEVICE void move_in_block(const u8* source, u8* target, BlockShape block, ShuffleLayout layout, u32 group) {
    const u32 item_bytes = layout.item_bytes;
    const u64 first = u64(group) * GROUP, end = min(first + GROUP, block.items);
    const bool bitwise = layout.kind == BIT_SHUFFLE;
    u8 *planar = FORWARD ? target : const_cast<u8*>(source), *plain = FORWARD ? const_cast<u8*>(source) : target;
    if (bitwise && block.items % GROUP) {  // Blosc 1 leaves such a block as it is
        for (u64 at = first * item_bytes; at < end * item_bytes; at++) target[at] = source[at];
    } else if (end - first == GROUP) {
        Planes planes = {planar + (bitwise ? group : first), block.items, bitwise ? block.items / GROUP : 1, bitwise};
        move_group<FORWARD>(planes, plain + first * item_bytes, item_bytes);
    } else {
        for (u64 item = first; item < end; item++)
            for (u32 plane = 0; plane < item_bytes; plane++) {
                u64 in_planes = plane * block.items + item, in_items = item * item_bytes + plane;
                target[FORWARD ? in_planes : in_items] = source[FORWARD ? in_items : in_planes];
            }
    }
    if (group == 0)
        for (u64 at = block.items * item_bytes; at < block.bytes; at++) target[at] = source[at];
}

// Rows that are NO_SHUFFLE are left alone.
template <bool FORWARD>
DEVICE void rearrange(const Shuffling& job) {
    const Step& step = job.step;
    const u32 row = step.row();
    if (!step.rows.is_valid(row)) return;
    const ShuffleLayout layout = job.layouts[row * job.layout_stride];
    const u64 size = step.rows.sizes[row];
    if (layout.kind == NO_SHUFFLE || !size) return;
    const BlockShape whole = block_shape(layout.block_bytes ? layout.block_bytes : size, layout.item_bytes);
    const u64 whole_blocks = size / whole.bytes;
    const BlockShape rest = block_shape(size - whole_blocks * whole.bytes, layout.item_bytes);
    const u64 groups = whole_blocks * whole.groups() + rest.groups();  // below 2^32: a row is at most 16 GiB
    const u8* source = step.rows.addresses[row];
    u8* target = step.target(row);
    for (u64 group = step.first_item(); group < groups; group += step.stride()) {
        u32 block = u32(group) / whole.groups();
        u64 at = block * whole.bytes;
        bool is_whole = block < whole_blocks;
        BlockShape shape = {is_whole ? whole.bytes : rest.bytes, is_whole ? whole.items : rest.items};
        move_in_block<FORWARD>(source + at, target + at, shape, layout, u32(group) - block * whole.groups());
    }
}

// As many thread blocks per multiprocessor as leave a group of 8-byte items in registers.
KERNEL(PART_THREADS, 4) shuffle_rows(const Shuffling job) { rearrange<true>(job); }
KERNEL(PART_THREADS, 3) unshuffle_rows(const Shuffling job) { rearrange<false>(job); }
