// Between some of a step's rows and the matrices that a plugin works on.

struct Matrix {
    Step step;
    const u64* chosen;  // the step's row for each line of the matrix
    u8* bytes;
    u64 lines, width;
    u64* sizes;  // of each line; for adopt_rows, null if all are full
    u64 exact;   // rows must fill their line
};

// Rows that are not valid, or do not fit, become empty lines.
KERNEL(PART_THREADS) pack_rows(const Matrix job) {
    const Step& step = job.step;
    const u64 line = step.row(), row = job.chosen[line];
    u64 size = step.rows.sizes[row];
    if (size > job.width || (job.exact && size < job.width)) step.rows.reject(row);
    if (!step.rows.is_valid(row)) size = 0;
    const u8* source = step.rows.addresses[row];
    u8* target = job.bytes + line * job.width;
    for (u64 at = step.first_item(); at < job.width; at += step.stride()) target[at] = at < size ? source[at] : 0;
    if (step.first_item() == 0) job.sizes[line] = size;
}

// Points the targets at the lines, a thread for each.
KERNEL(ROW_THREADS) adopt_rows(const Matrix job) {
    const u64 line = grid_thread();
    if (line >= job.lines) return;
    const u64 row = job.chosen[line], size = job.sizes ? job.sizes[line] : job.width;
    if (size > job.width) return job.step.rows.reject(row);
    job.step.targets[row] = job.bytes + line * job.width;
    job.step.target_sizes[row] = size;
}
