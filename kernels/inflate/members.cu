// The gzip and zlib containers (RFC 1952 and 1950) and their checksums, with a warp for each stream.

constexpr u32 GZIP_START = 0x088B1F, GZIP_HEADER = 10, GZIP_TRAILER = 8, ZLIB_HEADER = 2, ZLIB_TRAILER = 4;
enum GzipFlag { IS_TEXT = 1, HAS_EXTRA = 4, HAS_NAME = 8, HAS_COMMENT = 16 };
constexpr u32 CRC_POLYNOMIAL = 0xEDB88320, ADLER_MODULUS = 65521;

// Polynomials have x^0 in their highest bit.
DEVICE u32 times_x(u32 value) { return value >> 1 ^ (value & 1 ? CRC_POLYNOMIAL : 0); }

DEVICE u32 multiply(u32 a, u32 b) {
    u32 product = 0;
    for (; a; a <<= 1, b = times_x(b)) product ^= a >> 31 ? b : 0;
    return product;
}

// Calls `add` with each byte of this lane's segment, and returns how many bytes follow the segment.
template <class Add>
DEVICE u32 visit_stretch(const u8* data, u32 size, Add add) {
    const u32 share = (size + WARP - 1) / WARP, end = min(size, (lane_id() + 1) * share);
    u32 at = min(size, lane_id() * share);
    for (; at < end && u64(data + at) % 16; at++) add(data[at]);
    for (; at + 16 <= end; at += 16) {
        const uint4 vector = *(const uint4*)(data + at);
        const u32 words[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
        for (u32 i = 0; i < 16; i++) add(u8(words[i / 4] >> 8 * (i % 4)));
    }
    for (; at < end; at++) add(data[at]);
    return size - end;
}

// Each lane's remainder is moved past the bytes after its segment, and then they add up.
DEVICE u32 crc32(const u8* data, u32 size, u32* table) {
    for (u32 byte = lane_id(); byte < 256; byte += WARP) {
        u32 value = byte;
        for (u32 bit = 0; bit < 8; bit++) value = times_x(value);
        table[byte] = value;
    }
    __syncwarp();
    u32 crc = lane_id() ? 0 : ~0u;
    u32 after = visit_stretch(data, size, [&](u8 byte) { crc = crc >> 8 ^ table[u8(crc) ^ byte]; });
    for (u32 power = 1u << (31 - 8); after; after >>= 1, power = multiply(power, power))
        if (after & 1) crc = multiply(crc, power);
    __syncwarp();
    for (u32 step = 1; step < WARP; step *= 2) crc ^= __shfl_xor_sync(ALL_LANES, crc, step);
    return ~crc;
}

DEVICE u32 adler32(const u8* data, u32 size) {
    u64 sum = 0, sum_of_sums = 0;  // a segment has at most 2^26 bytes, so neither overflows
    const u32 after = visit_stretch(data, size, [&](u8 byte) { sum_of_sums += sum += byte; });
    sum %= ADLER_MODULUS;
    const u32 low = 1 + warp_sum(sum), high = size + warp_sum((sum_of_sums + sum * after) % ADLER_MODULUS);
    return high % ADLER_MODULUS << 16 | low % ADLER_MODULUS;
}

// A header with a checksum of its own, or with a very long text, is left to the host.
DEVICE bool skip_gzip_header(Inflater& stream) {
    constexpr u32 MAX_TEXT_BYTES = 4096;
    const u8* header = stream.data + stream.at;
    const u32 left = stream.size - stream.at;
    if (left < GZIP_HEADER + GZIP_TRAILER || (little_endian_word(header) & 0xffffff) != GZIP_START) return false;
    const u32 flags = header[3];
    u32 at = GZIP_HEADER + (flags & HAS_EXTRA ? 2 + (header[GZIP_HEADER] | header[GZIP_HEADER + 1] << 8) : 0);
    const u32 end = min(left, at + MAX_TEXT_BYTES);
    for (u32 texts = __popc(flags & (HAS_NAME | HAS_COMMENT)); texts && at < end;) texts -= !header[at++];
    stream.at += at;
    return at < end && !(flags & ~(IS_TEXT | HAS_EXTRA | HAS_NAME | HAS_COMMENT));
}

DEVICE bool inflate_gzip_member(Inflater& stream) {
    if (!skip_gzip_header(stream) || !stream.inflate() || stream.size - stream.at < GZIP_TRAILER) return false;
    const u8* trailer = stream.data + stream.at;
    const u32 size = stream.written - stream.floor;
    stream.at += GZIP_TRAILER;
    __syncwarp();
    const u32 crc = crc32(stream.out + stream.floor, size, stream.memory.input.words);
    return crc == little_endian_word(trailer) && size == little_endian_word(trailer + 4);
}

DEVICE bool inflate_zlib_member(Inflater& stream) {
    if (stream.size - stream.at < ZLIB_HEADER + ZLIB_TRAILER) return false;
    const u32 header = stream.data[stream.at] << 8 | stream.data[stream.at + 1];
    // Deflate, a window of at most 32 KiB, and no dictionary.
    if (header % 31 || (header & 0x8F20) != 0x0800) return false;
    stream.at += ZLIB_HEADER;
    if (!stream.inflate() || stream.size - stream.at < ZLIB_TRAILER) return false;
    const u32 expected = __byte_perm(little_endian_word(stream.data + stream.at), 0, 0x0123);
    stream.at += ZLIB_TRAILER;
    return adler32(stream.out + stream.floor, stream.written - stream.floor) == expected;
}

struct Inflating {
    Streams streams;
    u64* written;
    int* failures;
};

// The first byte tells gzip from zlib, whichever the metadata names.
KERNEL(WARP) inflate_streams(const Inflating job) {
    __shared__ InflateMemory memory;
    const Streams& streams = job.streams;
    const u32 number = blockIdx.x, size = streams.sizes[number], capacity = streams.capacities[number];
    const u32 blocks = capacity / BYTES_PER_BLOCK + SPARE_BLOCKS;
    Inflater stream = {memory, streams.sources[number], size, streams.targets[number], capacity, blocks};
    bool is_valid = size;
    const bool is_gzip = is_valid && stream.data[0] == u8(GZIP_START);
    while (is_valid && stream.at < size) is_valid = is_gzip ? inflate_gzip_member(stream) : inflate_zlib_member(stream);
    if (lane_id() == 0) job.written[number] = stream.written, job.failures[number] = !is_valid;
}
