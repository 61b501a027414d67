// The delta filter: running sums along each row.

constexpr u32 THREAD_ELEMENTS = 8, DELTA_TILE = PART_THREADS * THREAD_ELEMENTS, PART_WARPS = PART_THREADS / WARP;

// The sum of `value` over the earlier threads of the block; `total` gets that over all of them.
DEVICE u64 block_exclusive_sum(u64 value, u64& total) {
    __shared__ u64 warp_totals[PART_WARPS];
    u64 through = value;
    for (u32 step = 1; step < WARP; step *= 2) {
        u64 low = __shfl_up_sync(ALL_LANES, u32(through), step);
        u64 high = __shfl_up_sync(ALL_LANES, u32(through >> 32), step);
        if (lane_id() >= step) through += high << 32 | low;
    }
    if (lane_id() == WARP - 1) warp_totals[threadIdx.x / WARP] = through;
    __syncthreads();
    total = 0;
    for (u32 warp = 0; warp < PART_WARPS; warp++) {
        if (warp == threadIdx.x / WARP) through += total;
        total += warp_totals[warp];
    }
    __syncthreads();
    return through - value;
}

struct Range { u64 start, stop; };

// This thread block's elements: a run of whole tiles.
DEVICE Range own_elements(const Filter& job) {
    u64 count = job.elements(job.step.row()), share = (count / DELTA_TILE / job.step.parts + 1) * DELTA_TILE;
    return {min(job.step.part() * share, count), min((job.step.part() + 1) * share, count)};
}

// Integers wrap around, so their sums may be taken in any order: first each part's, then all within it.
KERNEL(PART_THREADS) sum_parts(const Filter job) {
    if (!job.step.rows.is_valid(job.step.row())) return;
    const u8* source = job.step.rows.addresses[job.step.row()];
    const Range range = own_elements(job);
    u64 sum = 0, total;
    for (u64 at = range.start + threadIdx.x; at < range.stop; at += PART_THREADS)
        sum += job.source.extended(job.source.load(source, at));
    block_exclusive_sum(sum, total);
    if (threadIdx.x == 0) job.part_sums[blockIdx.x] = total;
}

KERNEL(PART_THREADS) decode_integer_delta(const Filter job) {
    const Step& step = job.step;
    if (!step.rows.is_valid(step.row())) return;
    const u8* source = step.rows.addresses[step.row()];
    u8* target = step.target(step.row());
    const Range range = own_elements(job);
    u64 earlier = 0, carry, total;
    for (u32 part = threadIdx.x; part < step.part(); part += PART_THREADS)
        earlier += job.part_sums[blockIdx.x - 1 - part];
    block_exclusive_sum(earlier, carry);
    for (u64 tile = range.start; tile < range.stop; tile += DELTA_TILE, carry += total) {
        u64 first = tile + threadIdx.x * THREAD_ELEMENTS, sums[THREAD_ELEMENTS], sum = 0;
#pragma unroll
        for (u32 i = 0; i < THREAD_ELEMENTS; i++)
            sums[i] = sum += first + i < range.stop ? job.source.extended(job.source.load(source, first + i)) : 0;
        u64 before = carry + block_exclusive_sum(sum, total);
#pragma unroll
        for (u32 i = 0; i < THREAD_ELEMENTS; i++)
            if (first + i < range.stop) job.target.store(target, first + i, before + sums[i]);
    }
}

template <u32 CODE>
DEVICE void add_in_order(u64* values, u32 first, u32 count, u64& sum, bool& unsure) {
#pragma unroll 8
    for (u32 i = first; i < count; i++) values[i] = sum = operate<ADD>(sum, values[i], CODE, unsure);
}

// Rounding depends on the order, so one thread adds up a row; the rest of its block only load and store.
KERNEL(PART_THREADS) decode_float_delta(const Filter job) {
    __shared__ u64 values[DELTA_TILE];
    const u32 row = blockIdx.x;
    if (!job.step.rows.is_valid(row)) return;
    const u8* source = job.step.rows.addresses[row];
    u8* target = job.step.target(row);
    bool unsure = false;
    for (u64 tile = 0, elements = job.elements(row), sum = 0; tile < elements; tile += DELTA_TILE) {
        const u32 count = min(elements - tile, u64(DELTA_TILE)), first = tile == 0;
        for (u32 i = threadIdx.x; i < count; i += PART_THREADS)
            values[i] = cast(job.source.load(source, tile + i), job.source, job.working, unsure);
        __syncthreads();
        if (threadIdx.x == 0) {
            if (first) sum = values[0];  // adding it to zero would lose the sign of -0.0
            if (job.working.code == FLOAT64) add_in_order<FLOAT64>(values, first, count, sum, unsure);
            else if (job.working.code == FLOAT32) add_in_order<FLOAT32>(values, first, count, sum, unsure);
            else add_in_order<FLOAT16>(values, first, count, sum, unsure);
        }
        __syncthreads();
        for (u32 i = threadIdx.x; i < count; i += PART_THREADS)
            job.target.store(target, tile + i, cast(values[i], job.working, job.target, unsure));
    }
    if (unsure) job.step.rows.reject(row);
}
