// Turns whole shards into rows of chunks. An index is a pair of u64, offset and size, for each chunk.

constexpr u64 ENTRY_BYTES = 16, NO_CHUNK = ~0ull;

struct Indexes {
    Step step;  // from shards to their indexes, whose sizes are given
    const int* shard_statuses;
    u64 at_start;
};

// A thread per shard.
KERNEL(ROW_THREADS) find_indexes(const Indexes job) {
    const Step& step = job.step;
    u32 shard = grid_thread();
    if (shard >= step.rows.count) return;
    u64 size = step.rows.sizes[shard], index_bytes = step.target_sizes[shard];
    int status = job.shard_statuses[shard];
    if (status == VALID && size < index_bytes) status = REJECTED;
    step.rows.statuses[shard] = status;
    if (status == VALID) step.targets[shard] = step.rows.addresses[shard] + (job.at_start ? 0 : size - index_bytes);
}

struct Lookup {
    Step indexes;
    const u64 *shards, *entries, *bounds;  // of each wanted chunk
    DeviceBatch chunks;  // to be filled in
    bool at_start, big_endian;
};

DEVICE u64 index_word(const u8* at, bool big_endian) {
    u64 word = 0;
#pragma unroll
    for (u32 i = 0; i < 8; i++) word |= u64(at[i]) << 8 * (big_endian ? 7 - i : i);
    return word;
}

DEVICE int look_up(const Lookup& job, u32 chunk, const u8*& address, u64& size) {
    const Step& indexes = job.indexes;
    u64 shard = job.shards[chunk];
    if (indexes.rows.statuses[shard] != VALID) return indexes.rows.statuses[shard];
    const u8* entry = indexes.targets[shard] + job.entries[chunk] * ENTRY_BYTES;
    u64 offset = index_word(entry, job.big_endian), length = index_word(entry + 8, job.big_endian);
    if (offset == NO_CHUNK && length == NO_CHUNK) return MISSING;
    u64 index_bytes = indexes.target_sizes[shard], first = job.at_start ? index_bytes : 0;
    u64 end = indexes.rows.sizes[shard] - index_bytes + first;
    if (offset < first || offset > end || length > end - offset || length > job.bounds[chunk]) return REJECTED;
    address = indexes.rows.addresses[shard] + offset, size = length;
    return VALID;
}

// A thread per wanted chunk.
KERNEL(ROW_THREADS) look_up_chunks(const Lookup job) {
    u32 chunk = grid_thread();
    if (chunk >= job.chunks.count) return;
    const u8* address = nullptr;
    u64 size = 0;
    job.chunks.statuses[chunk] = look_up(job, chunk, address, size);
    const_cast<const u8**>(job.chunks.addresses)[chunk] = address;
    const_cast<u64*>(job.chunks.sizes)[chunk] = size;
}
