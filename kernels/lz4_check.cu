// Walks LZ4 blocks without decoding them, because nvCOMP writes out of bounds on a damaged one.

DEVICE u32 extended(u32 length, const u8* in, u32& at, u32 end) {
    for (u32 more = length == 15 ? 255 : 0; more == 255 && at < end && length < 1u << 31; length += more)
        more = in[at++];
    return length;
}

// Every copy stays within its buffers, the block ends as the format demands, and it decodes to exactly `capacity`.
DEVICE bool is_sound(const u8* in, u32 end, u32 capacity) {
    for (u32 at = 0, out = 0; at < end;) {
        const u32 token = in[at++], literals = extended(token >> 4, in, at, end);
        if (literals > end - at || literals > capacity - out) return false;
        at += literals, out += literals;
        if (at == end) return out == capacity && literals >= min(capacity, LZ4_LAST_LITERALS);
        if (end - at < 3 || capacity - out < LZ4_LAST_MATCH) return false;
        const u32 distance = in[at] | in[at + 1] << 8;
        at += 2;
        const u32 match = LZ4_MIN_MATCH + extended(token & 15, in, at, end);
        if (distance == 0 || distance > out || match > capacity - out) return false;
        out += match;
    }
    return false;
}

struct Lz4Check { Streams streams; };

// Empties the streams that are not valid. One thread per thread block: the walk is serial, and neighbours
// in a warp would only wait for each other.
KERNEL(1) check_lz4(const Lz4Check job) {
    const Streams& streams = job.streams;
    u32 at = blockIdx.x, capacity = streams.capacities[at];
    if (!capacity || !is_sound(streams.sources[at], streams.sizes[at], capacity)) streams.sizes[at] = 0;
}
