// A decompressor's work: streams, each of which belongs to a row. device_decoding.py mirrors it.

struct Streams {
    const u8** sources;
    u64* sizes;  // zero for a stream that is not to be read
    u8** targets;
    u64* capacities;
    u32* owners;
    u64 count;
    DeviceBatch rows;

    METHOD void reject(u64 at) const { rows.reject(owners[at]); }

    METHOD void set(u64 at, u32 owner, const u8* source, u64 size, u8* target, u64 capacity) const {
        sources[at] = source, sizes[at] = size, targets[at] = target, capacities[at] = capacity, owners[at] = owner;
    }
};
