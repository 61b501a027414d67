// The tables that all stages of the zstd decoder share.

enum Status { OK, CORRUPT, TARGET_TOO_SMALL, UNSUPPORTED, SCRATCH_FULL, BAD_CHECKSUM };

// A raw or RLE block is treated as a block with literals and no sequences.
struct __align__(16) Block {
    u32 start, size;                   // in the chunk's output
    u32 literal_start, literal_count;  // in the chunk's scratch
    u32 first_record, sequence_count;  // among the batch's words
    u32 frame_start;  // in the chunk's output
    u32 chunk;
    u32 repeats[3];  // after decode_sequences: at the block's end, symbolic; after place_blocks: at its start
    union {
        u32 frame_size;  // as declared, or NONE
        u32 floor;       // after place_blocks: matches may not reach before this output position
    };
    const u8* content;
    u32 content_size;
    u32 literals_at, literal_bytes, modes_at;  // within content
    u32 huffman_block, table_block[FIELDS];    // the blocks that describe this one's tables
    u8 coding, literal_coding, streams;
    bool opens_frame, closes_frame, checksum_follows;
    u8 window;  // the frame's window descriptor
};

struct Chunk {
    u32 first_span, first_word;  // of its span index and its scratch
    u32 first_block, block_count;
    u32 size;     // decoded bytes; zero unless placed
    bool placed;  // accepted by place_blocks
};

// Lists of the blocks that each entropy kernel has work in.
enum Queue { SEQUENCE_QUEUE, HUFFMAN_QUEUE, COPY_QUEUE, QUEUES };

struct Sizes { u64 spans, blocks, words; };
struct Usage : Sizes { u32 queued[QUEUES]; };
struct Cursor { u32 block, sequence; };

// Every kernel's only argument; codecs/zstd/device.py mirrors it.
struct Batch {
    const u8* const* sources;
    const u64* source_sizes;
    u8* const* targets;
    const u64* capacities;
    u64* written;
    int* statuses;
    Usage* used;
    Chunk* chunks;
    Block* blocks;
    u32* queues;
    u64* words;  // each chunk's scratch: literals from its start, and records from its end
    Cursor* spans;
    u32* cells;
    Sizes room;
    u32 count, largest;
    u32 wave_start, wave_size;    // the output positions that a wave covers...
    u32 wave_first, wave_chunks;  // ...in each of these chunks
};

static_assert(sizeof(Block) == BLOCK_BYTES && sizeof(Chunk) == CHUNK_BYTES && sizeof(Usage) == USAGE_BYTES);

// One decoded sequence: where it ends in its block's output and literals, and its offset.
struct Record {
    u32 end, literal_end, offset;

    // 17, 17 and 30 bits.
    METHOD u64 pack() const { return (end - 1 + (literal_end << 17)) | u64((literal_end >> 15) + (offset << 2)) << 32; }
    DEVICE Record unpack(u64 bits) { return {(u32(bits) & 0x1ffff) + 1, u32(bits >> 17) & 0x1ffff, u32(bits >> 34)}; }
};

// A block does not know the repeat offsets it starts with, so it names them: "slot s, minus d".
constexpr u32 SYMBOLIC = 1u << 29, SYMBOLIC_SLOT_SHIFT = 20, SYMBOLIC_MINUS = (1u << SYMBOLIC_SLOT_SHIFT) - 1;

DEVICE u32 symbolic_offset(u32 slot) { return SYMBOLIC | slot << SYMBOLIC_SLOT_SHIFT | SYMBOLIC_MINUS; }

DEVICE u32 concrete_offset(u32 offset, u32 first, u32 second, u32 third) {
    if (offset < SYMBOLIC) return offset;
    u32 slot = (offset >> SYMBOLIC_SLOT_SHIFT) & 3;
    return (slot == 0 ? first : slot == 1 ? second : third) - (~offset & SYMBOLIC_MINUS);
}

DEVICE void fail(const Batch& batch, u32 chunk, Status status) { atomicCAS(batch.statuses + chunk, OK, status); }

DEVICE u8* literals_of(const Batch& batch, u32 chunk) { return (u8*)(batch.words + batch.chunks[chunk].first_word); }

DEVICE u32& queue_entry(const Batch& batch, Queue queue, u32 at) {
    return batch.queues[queue * batch.room.blocks + at];
}

// `prefix` followed by the top `count` (modulo 32) bits of `bits`.
DEVICE u32 append_bits(u32 prefix, u32 bits, u32 count) { return __funnelshift_l(bits, prefix, count); }

// Makes the compiler keep a global pointer in registers instead of working it out again at every use.
template <class T>
DEVICE T* settled(T* pointer) {
    asm("" : "+l"(pointer));
    __builtin_assume(__isGlobal(pointer));
    return pointer;
}

// Indexing by bytes saves the hot loops an address instruction.
template <class T>
DEVICE T at_byte(const T* base, u32 offset) { return *(const T*)((const u8*)base + int(offset)); }
