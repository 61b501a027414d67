// What comes before and after a decompressor, a thread per stream.

constexpr u32 SIZE_PREFIX = 4;

struct Listing {
    Step step;
    Streams streams;
    u64 prefixed;  // rows start with their decoded size, as numcodecs' LZ4 does
};

// Makes one stream of each row.
KERNEL(ROW_THREADS) list_rows(const Listing job) {
    const Step& step = job.step;
    u32 row = grid_thread();
    if (row >= step.rows.count) return;
    const u8* source = step.rows.addresses[row];
    u64 size = step.rows.sizes[row], capacity = step.target_sizes[row];
    bool wanted = step.rows.is_valid(row);
    if (wanted && job.prefixed) {
        wanted = size > SIZE_PREFIX && little_endian_word(source) <= capacity;
        if (wanted) capacity = little_endian_word(source), source += SIZE_PREFIX, size -= SIZE_PREFIX;
    }
    wanted &= size && size <= MAX_STREAM_BYTES && capacity <= MAX_STREAM_BYTES;
    if (!wanted) step.rows.reject(row);
    job.streams.set(row, row, source, wanted ? size : 0, step.target(row), wanted ? capacity : 0);
}

struct StandIns {
    Streams streams;
    const u8* stream;  // decodes to one byte
    u64 size;
    u8* sinks;  // a byte for each stream
};

// nvCOMP cannot skip a stream, so those that are not to be read are replaced by a valid one.
KERNEL(ROW_THREADS) stand_in(const StandIns job) {
    const Streams& streams = job.streams;
    u32 at = grid_thread();
    if (at >= streams.count || streams.sizes[at]) return;
    streams.reject(at);
    streams.set(at, streams.owners[at], job.stream, job.size, job.sinks + at, 1);
}

struct Verdicts {
    Streams streams;
    const u64* written;
    const int* failures;  // zero for success
    u64 exact;            // streams must fill their targets
};

// Rejects the owners of streams that failed; the capacities of the others become their decoded sizes.
KERNEL(ROW_THREADS) settle_streams(const Verdicts job) {
    const Streams& streams = job.streams;
    u32 at = grid_thread();
    if (at >= streams.count) return;
    u64 written = job.written[at], capacity = streams.capacities[at];
    if (job.failures[at] || written > capacity || (job.exact && written < capacity))
        streams.reject(at);
    else
        streams.capacities[at] = written;
}
