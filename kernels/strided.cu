// Copies a segment of a strided array, counted in C order, to or from consecutive bytes.

struct StridedCopy {
    u8* array;
    u8* packed;
    u64 first, count;  // in words
    u32 rank, word_bytes, unpacks;
    u64 shape[MAX_AXES];
    i64 strides[MAX_AXES];
};

template <class Word>
DEVICE void move_word(u8* strided, u8* packed, bool unpacks) {
    if (unpacks) *(Word*)strided = *(Word*)packed;
    else *(Word*)packed = *(Word*)strided;
}

KERNEL(THREADS) copy_strided(const StridedCopy copy) {
    u64 word = grid_thread(), rest = copy.first + word;
    if (word >= copy.count) return;
    u8 *strided = copy.array, *packed = copy.packed + word * copy.word_bytes;
    for (u32 axis = copy.rank; axis-- > 0;) {
        strided += i64(rest % copy.shape[axis]) * copy.strides[axis];
        rest /= copy.shape[axis];
    }
    if (copy.word_bytes == 8) move_word<u64>(strided, packed, copy.unpacks);
    else if (copy.word_bytes == 4) move_word<u32>(strided, packed, copy.unpacks);
    else if (copy.word_bytes == 2) move_word<u16>(strided, packed, copy.unpacks);
    else move_word<u8>(strided, packed, copy.unpacks);
}
