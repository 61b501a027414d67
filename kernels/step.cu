// One codec's view of a wave: a row in and a row out for each chunk. device_decoding.py mirrors it.

struct Step {
    DeviceBatch rows;
    const u8** targets;
    u64* target_sizes;  // the room at each target, until the step replaces it by the bytes written
    u32 parts;  // thread blocks per row, in kernels that spread a row over several

    METHOD u32 row() const { return blockIdx.x / parts; }
    METHOD u32 part() const { return blockIdx.x % parts; }
    METHOD u8* target(u32 row) const { return const_cast<u8*>(targets[row]); }

    // This thread's first item of its row, and the distance to its next.
    METHOD u64 first_item() const { return u64(part()) * blockDim.x + threadIdx.x; }
    METHOD u64 stride() const { return u64(parts) * blockDim.x; }
};
