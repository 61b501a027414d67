// Sets the sizes of decoded rows, a thread per row.

struct Resizing {
    Step step;
    u64 source_unit, target_unit;
};

// For a codec that turns every `source_unit` bytes into `target_unit`.
KERNEL(ROW_THREADS) size_targets(const Resizing job) {
    const Step& step = job.step;
    u32 row = grid_thread();
    if (row >= step.rows.count || !step.rows.is_valid(row)) return;
    u64 size = step.rows.sizes[row], units = size / job.source_unit;
    if (size % job.source_unit || units > step.target_sizes[row] / job.target_unit) return step.rows.reject(row);
    step.target_sizes[row] = units * job.target_unit;
}
