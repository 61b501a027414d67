// Copies one strided array into another of the same shape and another type. Needs numbers.cu.
// Constants: FROM and TO, the codes of the types; MAX_AXES, THREADS.

struct Converting {
    const u8* source;
    u8* target;
    u64 count, rank;
    u64 shape[MAX_AXES];
    i64 source_strides[MAX_AXES], target_strides[MAX_AXES];  // in bytes
};

KERNEL(THREADS) convert_items(const Converting job) {
    u64 rest = grid_thread();
    if (rest >= job.count) return;
    const u8* source = job.source;
    u8* target = job.target;
    for (u32 axis = job.rank; axis-- > 0;) {
        i64 place = rest % job.shape[axis];
        rest /= job.shape[axis];
        source += place * job.source_strides[axis];
        target += place * job.target_strides[axis];
    }
    *reinterpret_cast<Number<TO>*>(target) = convert<Number<TO>>(*reinterpret_cast<const Number<FROM>*>(source));
}
