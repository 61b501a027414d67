// Checks on the sizes of rows, a thread per row.

struct Resizing {
    Step step;
    u64 source_unit, target_unit;
};

// For a codec that turns every `source_unit` bytes into `target_unit`.
KERNEL(ROW_THREADS) size_targets(const Resizing job) {
    const Step& step = job.step;
    u32 row = grid_thread();
    if (row >= step.rows.count || !step.rows.sound(row)) return;
    u64 size = step.rows.sizes[row], units = size / job.source_unit;
    if (size % job.source_unit || units > step.target_sizes[row] / job.target_unit) return step.rows.refuse(row);
    step.target_sizes[row] = units * job.target_unit;
}

struct Expectation {
    Rows rows;
    const u64* expected;
};

KERNEL(ROW_THREADS) require_sizes(const Expectation job) {
    u32 row = grid_thread();
    if (row < job.rows.count && job.rows.sound(row) && job.rows.sizes[row] != job.expected[row]) job.rows.refuse(row);
}
