// How a row is shuffled. shuffle.py mirrors it.

enum ShuffleKind { NO_SHUFFLE, BYTE_SHUFFLE, BIT_SHUFFLE };

struct ShuffleLayout {
    u64 block_bytes;  // each block is shuffled by itself, the last being shorter; zero for one block
    u32 item_bytes, kind;
};
