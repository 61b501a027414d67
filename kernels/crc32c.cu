// Around nvCOMP's CRC32C, a thread per row: finds the bytes that a checksum covers, then compares.

constexpr u32 CHECKSUM_BYTES = 4;

struct Checksums {
    Step step;  // targets point into the sources
    const u32* computed;
    u64 at_start;
};

// nvCOMP reads every row, so those that are not valid become empty ones at a harmless address.
KERNEL(ROW_THREADS) trim_checksums(const Checksums job) {
    const Step& step = job.step;
    u32 row = grid_thread();
    if (row >= step.rows.count) return;
    u64 size = step.rows.sizes[row];
    if (size < CHECKSUM_BYTES) step.rows.reject(row);
    bool valid = step.rows.is_valid(row);
    const u32 skipped = job.at_start ? CHECKSUM_BYTES : 0;
    step.targets[row] = valid ? step.rows.addresses[row] + skipped : (const u8*)step.target_sizes;
    step.target_sizes[row] = valid ? size - CHECKSUM_BYTES : 0;
}

KERNEL(ROW_THREADS) compare_checksums(const Checksums job) {
    const Step& step = job.step;
    u32 row = grid_thread();
    if (row >= step.rows.count || !step.rows.is_valid(row)) return;
    const u8* stored = step.rows.addresses[row] + (job.at_start ? 0 : step.target_sizes[row]);
    if (little_endian_word(stored) != job.computed[row]) step.rows.reject(row);
}
