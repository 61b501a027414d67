// Writes a zstd block's sequences section. Only the three FSE states are serial, and each has a lane.

// With fewer sequences, the format's own tables are shorter than a description of better ones.
constexpr u32 LEAST_DESCRIBED_SEQUENCES = 32;
constexpr u32 MAX_DESCRIPTION_BYTES = 96;

// A literal length, an offset value and a match length less MIN_MATCH, in the order of `Field`.
struct Sequence {
    static constexpr u32 BITS = 21;
    u64 packed;

    DEVICE Sequence of(u32 literals, u32 offset_value, u32 match_length) {
        return {literals | u64(offset_value) << BITS | u64(match_length - MIN_MATCH) << 2 * BITS};
    }

    METHOD u32 operator[](u32 field) const { return low_bits(packed >> BITS * field, BITS); }
};

struct SequenceTables {
    LengthCodes lengths;
    u32 counts[FIELDS][SYMBOL_MASK + 1];
    Distribution distributions[FIELDS];
    FseEncoder<LENGTH_LOG> encoders[FIELDS];
    u8 descriptions[FIELDS][MAX_DESCRIPTION_BYTES];
    u32 steps[FIELDS][WARP + 1];  // for each lane's sequence: first its code, then the state's `bits << 8 | width`
};

struct Code { u32 symbol, extra_bits; };

DEVICE Code code_of(const LengthCodes& lengths, u32 field, u32 value) {
    if (field == OFFSET) return {high_bit(value), high_bit(value)};
    const u32 first = field == MATCH_LENGTH ? LITERAL_CODES : 0;
    if (value < 16) return {value, 0};
    u32 low = first + 16;
    for (u32 high = first + (field == MATCH_LENGTH ? MATCH_CODES : LITERAL_CODES); high - low > 1;) {
        const u32 middle = (low + high) / 2;
        if (lengths.prefixes[middle] <= value >> lengths.extra_bits[middle]) low = middle;
        else high = middle;
    }
    return {low - first, lengths.extra_bits[low]};
}

// Chooses one field's table and builds its encoder. Returns the mode.
DEVICE TableMode choose_table(SequenceTables& tables, u32 field, u32 count, LaneBits& description) {
    Distribution& distribution = tables.distributions[field];
    const FieldFormat& format = FORMATS[field];
    u32 first = 0;
    while (!tables.counts[field][first]) first++;
    const bool is_single = tables.counts[field][first] == count;
    const TableMode mode = is_single ? SINGLE_SYMBOL : count < LEAST_DESCRIBED_SEQUENCES ? PREDEFINED : DESCRIBED;
    if (mode == SINGLE_SYMBOL) {
        set_single_symbol(first, distribution);
        description.put(first, 8);
    } else if (mode == PREDEFINED) {
        set_predefined(format, distribution);
    } else {
        normalise(tables.counts[field], format.codes, format.max_log, distribution);
        write_distribution(distribution, description);
    }
    tables.encoders[field].build(distribution);
    return mode;
}

// Sequence `i` is `end[-1 - i]`, and so the last, which is written first, is at the lowest address.
DEVICE void write_tables(SequenceTables& tables, const Sequence* end, u32 count, WarpBits& out) {
    if (lane_id() == 0) build_length_codes(tables.lengths);
    clear(tables.counts[0], FIELDS * (SYMBOL_MASK + 1));
    for (u32 i = lane_id(); i < count; i += WARP) {
        const Sequence sequence = (end - count)[i];
#pragma unroll
        for (u32 field = 0; field < FIELDS; field++)
            atomicAdd(tables.counts[field] + code_of(tables.lengths, field, sequence[field]).symbol, 1);
    }
    __syncwarp();
    LaneBits description = {tables.descriptions[lane_id() % FIELDS], 0};
    u32 mode = 0;
    if (lane_id() < FIELDS) mode = choose_table(tables, lane_id(), count, description) << (6 - 2 * lane_id());
    __syncwarp();
    out.put(warp_sum(mode), 8);
    for (u32 field = 0; field < FIELDS; field++)
        out.put_bytes(tables.descriptions[field], __shfl_sync(ALL_LANES, description.bytes(), field));
}

// Takes this lane's field through the codes of `count` sequences. A state of zero has yet to start.
DEVICE void advance_state(SequenceTables& tables, u32& state, u32 count) {
    const auto& encoder = tables.encoders[lane_id()];
    u32 *steps = tables.steps[lane_id()], i = 0;
    if (!state) state = encoder.start(steps[0]), steps[i++] = 0;
    for (; i < count; i++) {
        const u32 before = state, width = encoder.advance(state, steps[i]);
        steps[i] = low_bits(before, width) << 8 | width;
    }
}

// A lane's part of a bit stream.
struct Bits {
    u64 value;
    u32 width;

    METHOD void put(u32 bits, u32 count) { value |= u64(low_bits(bits, count)) << width, width += count; }
};

DEVICE void write_sequences(SequenceTables& tables, const Sequence* end, u32 count, WarpBits& out) {
    if (count < 128) out.put(count, 8);
    else if (count < 0x7F00) out.put(((count >> 8) + 128) | (count & 255) << 8, 16);
    else out.put(255 | (count - 0x7F00) << 8, 24);
    if (!count) return;
    write_tables(tables, end, count, out);
    u32 state = 0;
    for (u32 done = 0; done < count; done += WARP) {
        const bool present = done + lane_id() < count;
        Bits states = {}, extras = {};
        if (present) {
            const Sequence sequence = (end - count)[done + lane_id()];
            const Field order[FIELDS] = {LITERAL_LENGTH, MATCH_LENGTH, OFFSET};
#pragma unroll
            for (const Field field : order) {
                const Code code = code_of(tables.lengths, field, sequence[field]);
                tables.steps[field][lane_id()] = code.symbol;
                extras.put(sequence[field], code.extra_bits);
            }
        }
        __syncwarp();
        if (lane_id() < FIELDS) advance_state(tables, state, min(count - done, WARP));
        __syncwarp();
        if (present) {
            const Field order[FIELDS] = {OFFSET, MATCH_LENGTH, LITERAL_LENGTH};
#pragma unroll
            for (const Field field : order) {
                const u32 step = tables.steps[field][lane_id()];
                states.put(step >> 8, step & 255);
            }
        }
        const u32 at = out.reserve(states.width + extras.width);
        out.place(at, states.value);
        out.place(at + states.width, extras.value);
        out.flush();
    }
    Bits firsts = {};
    for (u32 field = FIELDS; field--;) firsts.put(__shfl_sync(ALL_LANES, state, field), tables.encoders[field].log);
    out.put(firsts.value, firsts.width);
    out.put_end_mark();
}
