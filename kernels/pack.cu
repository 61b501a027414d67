// Copies ranges of bytes from any address to any other, a thread block per range. Ranges do not overlap.

struct Packing {
    const u8* const* sources;
    u8* const* targets;
    const u64* sizes;
};

KERNEL(THREADS) copy_ranges(const Packing job) {
    const u8* source = job.sources[blockIdx.x];
    u8* target = job.targets[blockIdx.x];
    const u32 size = job.sizes[blockIdx.x];
    const u32 head = min(u32(-u64(target) % 4), size), words = (size - head) / 4, tail = head + 4 * words;
    if (threadIdx.x < head) target[threadIdx.x] = source[threadIdx.x];
    if (tail + threadIdx.x < size) target[tail + threadIdx.x] = source[tail + threadIdx.x];

    // Whole words are stored; each is cut from the two aligned words that hold its bytes.
    const u32 skew = u64(source + head) % 4, selector = 0x3210 + 0x1111 * skew;
    const u32* from = (const u32*)(source + head - skew);
    u32* to = (u32*)(target + head);
#pragma unroll 4
    for (u32 word = threadIdx.x; word < words; word += THREADS)
        to[word] = __byte_perm(__ldg(from + word), __ldg(from + word + (skew != 0)), selector);
}
