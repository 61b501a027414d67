// Sets chunks to the fill value, and finds those that hold anything else, by bit pattern.
// Chunks start at multiples of 16 bytes, and are spread over `parts` thread blocks each.

struct Filling {
    u8* const* chunks;
    const u64* sizes;
    const uint4* pattern;  // the fill value, repeated until it ends with a vector
    u32* differs;          // per chunk; starts as zero
    u32 pattern_vectors, parts;

    METHOD u32 row() const { return blockIdx.x / parts; }
    METHOD u32 first() const { return blockIdx.x % parts * THREADS + threadIdx.x; }
    METHOD u32 vectors() const { return sizes[row()] / sizeof(uint4); }  // a chunk has at most 16 GiB
    METHOD const uint4* pattern_at(u32 vector) const { return pattern + vector % pattern_vectors; }

    // Each of the bytes after the last vector goes to one thread.
    METHOD bool has_tail_byte() const { return first() < sizes[row()] % sizeof(uint4); }
    METHOD u8* tail_byte() const { return chunks[row()] + u64(vectors()) * sizeof(uint4) + first(); }
    METHOD u8 tail_fill() const { return ((const u8*)pattern_at(vectors()))[first()]; }
};

KERNEL(THREADS) fill_chunks(const Filling job) {
    uint4* chunk = (uint4*)job.chunks[job.row()];
    for (u32 at = job.first(), end = job.vectors(); at < end; at += job.parts * THREADS) chunk[at] = *job.pattern_at(at);
    if (job.has_tail_byte()) *job.tail_byte() = job.tail_fill();
}

KERNEL(THREADS) compare_with_fill(const Filling job) {
    const uint4* chunk = (const uint4*)job.chunks[job.row()];
    bool differs = job.has_tail_byte() && *job.tail_byte() != job.tail_fill();
    for (u32 at = job.first(), end = job.vectors(); at < end && !differs; at += job.parts * THREADS) {
        const uint4 found = chunk[at], fill = *job.pattern_at(at);
        differs = (found.x ^ fill.x) | (found.y ^ fill.y) | (found.z ^ fill.z) | (found.w ^ fill.w);
    }
    if (differs) job.differs[job.row()] = 1;  // all who store, store the same
}
