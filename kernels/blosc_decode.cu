// Reads Blosc frames, a warp per frame and a lane per block. survey_frames checks every size and offset and
// counts the streams; once the host has made room for them, list_streams walks the valid frames again.

enum Method { RAW, LZ4, ZSTD, METHODS };

struct Tally { u64 count, total, largest; };  // of streams, and their decoded bytes

struct Survey {
    Tally methods[METHODS];
    u64 shuffled_frames;
};

struct Span { u64 start, stop; };  // of a frame's decoded bytes

struct Frames {
    Step step;  // its targets take the decompressed streams
    const Span* wanted;  // for each row; null if all is
    ShuffleLayout* layouts;
    Survey* survey;
    // For list_streams:
    Streams streams[METHODS];
    u32* listed;  // for each method
    const u8** results;  // the room for each unshuffled frame; becomes the address of its decoded bytes

    METHOD Span span(u32 row) const { return wanted ? wanted[row] : Span{0, ~u64(0)}; }
};

struct Frame {
    const u8* data;
    u32 flags, item_bytes, decoded_bytes, block_bytes, stored_bytes;

    METHOD u32 codec() const { return flags >> BLOSC_CODEC_SHIFT; }
    METHOD u32 method() const { return codec() == BLOSC_LZ4 ? LZ4 : ZSTD; }
    METHOD u32 splits() const { return blosc_splits(flags, item_bytes, block_bytes); }
    METHOD u32 blocks() const { return flags & BLOSC_MEMCPYED ? 0 : (decoded_bytes - 1) / block_bytes + 1; }

    METHOD u32 shuffle() const {
        if (flags & BLOSC_MEMCPYED) return NO_SHUFFLE;
        if (flags & BLOSC_BYTE_SHUFFLED && item_bytes > 1) return BYTE_SHUFFLE;
        return flags & BLOSC_BIT_SHUFFLED ? BIT_SHUFFLE : NO_SHUFFLE;
    }
};

DEVICE Frame frame_at(const u8* data) {
    return {data, data[BLOSC_FLAGS_AT], data[BLOSC_ITEM_BYTES_AT], little_endian_word(data + BLOSC_DECODED_BYTES_AT),
            little_endian_word(data + BLOSC_BLOCK_BYTES_AT), little_endian_word(data + BLOSC_STORED_BYTES_AT)};
}

// Some writers leave bytes after the frame, so `size` may exceed what the header says.
DEVICE bool header_is_valid(const Frame& frame, u64 size, u64 capacity) {
    if (frame.data[BLOSC_VERSION_AT] != BLOSC_VERSION || frame.flags & BLOSC_RESERVED) return false;
    if (!frame.item_bytes || frame.decoded_bytes > min(capacity, u64(BLOSC_MAX_BYTES))) return false;
    if (frame.stored_bytes > min(size, u64(BLOSC_MAX_BYTES))) return false;
    if (!frame.block_bytes || frame.block_bytes > min(frame.decoded_bytes, BLOSC_MAX_BLOCK_BYTES)) return false;
    if (frame.flags & BLOSC_MEMCPYED) return frame.stored_bytes == frame.decoded_bytes + BLOSC_HEADER_BYTES;
    if (frame.codec() != BLOSC_LZ4 && frame.codec() != BLOSC_ZSTD) return false;
    if (frame.data[BLOSC_CODEC_VERSION_AT] != BLOSC_CODEC_VERSION || frame.block_bytes % frame.splits()) return false;
    if (u64(frame.blocks()) * frame.splits() > frame.decoded_bytes / MIN_STREAM_BYTES + SPARE_STREAMS) return false;
    return BLOSC_HEADER_BYTES + u64(frame.blocks()) * BLOSC_WORD <= frame.stored_bytes;
}

// Calls visit(stored bytes, their size, decoded position, decoded size) for each stream of those of this lane's
// blocks that hold wanted bytes. False if one does not lie within the frame.
template <class Visitor>
DEVICE bool walk_streams(const Frame& frame, Span wanted, Visitor visit) {
    const u32 blocks = frame.blocks();
    for (u32 block = lane_id(); block < blocks; block += WARP) {
        u32 position = block * frame.block_bytes, bytes = min(frame.block_bytes, frame.decoded_bytes - position);
        if (position >= wanted.stop || position + bytes <= wanted.start) continue;
        u32 splits = bytes == frame.block_bytes ? frame.splits() : 1, share = bytes / splits;
        u32 at = little_endian_word(frame.data + BLOSC_HEADER_BYTES + block * BLOSC_WORD);
        if (at < BLOSC_HEADER_BYTES + blocks * BLOSC_WORD) return false;
        for (u32 split = 0; split < splits; split++) {
            if (at > frame.stored_bytes - BLOSC_WORD) return false;
            u32 size = little_endian_word(frame.data + at);
            at += BLOSC_WORD;
            if (!size || size > frame.stored_bytes - at) return false;
            visit(frame.data + at, size, position + split * share, share);
            at += size;
        }
    }
    return true;
}

DEVICE void count_stream(Tally& tally, u64 bytes) {
    tally = {tally.count + 1, tally.total + bytes, max(tally.largest, bytes)};
}

DEVICE void add_tally(Tally& all, const Tally& mine) {
    if (!mine.count) return;
    atomicAdd(&all.count, mine.count);
    atomicAdd(&all.total, mine.total);
    atomicMax(&all.largest, mine.largest);
}

KERNEL(ROW_THREADS) survey_frames(const Frames job) {
    const Step& step = job.step;
    const u32 row = grid_thread() / WARP;
    if (row >= step.rows.count || !step.rows.is_valid(row)) return;
    const u64 size = step.rows.sizes[row];
    const Frame frame = size >= BLOSC_HEADER_BYTES ? frame_at(step.rows.addresses[row]) : Frame{};
    Tally raw = {}, compressed = {};
    bool valid = frame.data && header_is_valid(frame, size, step.target_sizes[row]);
    valid = valid && walk_streams(frame, job.span(row), [&](const u8*, u32 stored, u32, u32 decoded) {
        if (stored == decoded) count_stream(raw, decoded);
        else count_stream(compressed, decoded);
    });
    __syncwarp();  // every lane has read the status and the capacity
    if (__any_sync(ALL_LANES, !valid)) return step.rows.reject(row);
    add_tally(job.survey->methods[RAW], raw);
    add_tally(job.survey->methods[frame.method()], compressed);
    if (lane_id()) return;
    step.target_sizes[row] = frame.decoded_bytes;
    job.layouts[row] = {frame.block_bytes, frame.item_bytes, frame.shuffle()};
    if (frame.shuffle() != NO_SHUFFLE) atomicAdd(&job.survey->shuffled_frames, u64(1));
}

KERNEL(ROW_THREADS) list_streams(const Frames job) {
    const Step& step = job.step;
    const u32 row = grid_thread() / WARP;
    if (row >= step.rows.count || !step.rows.is_valid(row)) return;
    const Frame frame = frame_at(step.rows.addresses[row]);
    u8* target = step.target(row);
    walk_streams(frame, job.span(row), [&](const u8* source, u32 stored, u32 position, u32 decoded) {
        u32 method = stored == decoded ? u32(RAW) : frame.method();
        job.streams[method].set(atomicAdd(job.listed + method, 1u), row, source, stored, target + position, decoded);
    });
    if (lane_id() == 0 && frame.shuffle() == NO_SHUFFLE)
        job.results[row] = frame.flags & BLOSC_MEMCPYED ? frame.data + BLOSC_HEADER_BYTES : target;
}

struct Copying {
    Streams streams;
    u64 parts;  // thread blocks per stream
};

// Raw streams. Sources lie at any address, so they are read by bytes and written by words.
KERNEL(PART_THREADS) copy_streams(const Copying job) {
    const u32 stream = blockIdx.x / u32(job.parts), first = blockIdx.x % u32(job.parts) * PART_THREADS + threadIdx.x;
    const u8* source = job.streams.sources[stream];
    u8* target = job.streams.targets[stream];
    const u32 size = job.streams.sizes[stream], head = min(u32(-u64(target) % 4), size), words = (size - head) / 4;
#pragma unroll 4
    for (u32 word = first; word < words; word += u32(job.parts) * PART_THREADS) {
        const u8* at = source + head + 4 * word;
        ((u32*)(target + head))[word] = __ldg(at) | __ldg(at + 1) << 8 | __ldg(at + 2) << 16 | u32(__ldg(at + 3)) << 24;
    }
    if (first < head) target[first] = source[first];
    if (u32 at = head + 4 * words + first; at < size) target[at] = source[at];
}
