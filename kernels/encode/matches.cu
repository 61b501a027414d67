// Finds repeats for the LZ4 and zstd encoders. A warp takes a segment of a stream, 32 positions at a time: each lane
// looks for the best match at its position, and the warp then takes matches from left to right.
//
// The same input always gives the same matches. Input is read by aligned words, up to 12 bytes past its end.

// The segments of a batch, each for one thread block of one warp. device_encoding.py mirrors it.
struct Segments {
    const u8* const* streams;  // where each segment's stream starts
    const u64 *stream_sizes, *begins;
    u8* const* targets;
    u8* const* scratches;
    u64* written;
};

// Matches are found through the low 16 bits of positions, which also keeps them within LZ4's reach.
constexpr u32 MAX_DISTANCE = 0xffff, SHORTEST_MATCH = 4;
// A lane compares this far by itself. The warp measures a longer match together, if it takes it.
constexpr u32 LANE_MATCH_BYTES = 24;
// A lane copies this many literals by itself.
constexpr u32 LANE_LITERALS = 12;

struct Match { u32 length, distance; };

// The latest position of each hash of four bytes, and then of eight.
struct __align__(16) History { u16 positions[(1 << SHORT_HASH_LOG) + (1 << LONG_HASH_LOG)]; };

DEVICE u64 load_eight(const u8* at) {
    const u32 *words = (const u32*)(at - u64(at) % 4), shift = 8 * (u64(at) % 4);
    const u32 low = __ldg(words), middle = __ldg(words + 1), high = __ldg(words + 2);
    return __funnelshift_r(low, middle, shift) | u64(__funnelshift_r(middle, high, shift)) << 32;
}

DEVICE u32 equal_bytes(u64 a, u64 b) { return a == b ? 8 : (__ffsll(a ^ b) - 1) / 8; }

// Each lane asks for a copy. Most are of a few bytes, and the warp shares the others.
DEVICE void copy_literals(const u8* data, u32 from, u8* out, u32 to, u32 count) {
    if (count <= LANE_LITERALS)
        for (u32 i = 0; i < count; i++) out[to + i] = __ldg(data + from + i);
    for (u32 lanes = __ballot_sync(ALL_LANES, count > LANE_LITERALS); lanes; lanes &= lanes - 1) {
        const u32 lane = __ffs(lanes) - 1, size = __shfl_sync(ALL_LANES, count, lane);
        const u8* source = data + __shfl_sync(ALL_LANES, from, lane);
        u8* target = out + __shfl_sync(ALL_LANES, to, lane);
#pragma unroll 4
        for (u32 i = lane_id(); i < size; i += WARP) target[i] = __ldg(source + i);
    }
}

// One position's entries in the history.
struct Hashes {
    u32 slots[2], peers[2];  // peers are the lanes with the same slot

    METHOD void compute(u64 bytes) {
        slots[0] = u32(bytes) * 0x9E3779B1u >> (32 - SHORT_HASH_LOG);
        slots[1] = (1 << SHORT_HASH_LOG) + (bytes * 0x9E3779B97F4A7C15ull >> (64 - LONG_HASH_LOG));
        for (u32 i = 0; i < 2; i++) peers[i] = __match_any_sync(ALL_LANES, slots[i]);
    }

    METHOD u32 distance(const History& history, u32 table, u32 at) const {
        const u32 earlier = peers[table] & lanes_below(lane_id());
        return earlier ? lane_id() - high_bit(earlier) : (at - history.positions[slots[table]]) & MAX_DISTANCE;
    }

    // Of the lanes that share a slot, only the last writes it.
    METHOD void record(History& history, u32 at, bool wanted) const {
        const u32 lanes = __ballot_sync(ALL_LANES, wanted);
        __syncwarp();
        for (u32 i = 0; i < 2; i++)
            if (wanted && high_bit(peers[i] & lanes) == lane_id()) history.positions[slots[i]] = at;
        __syncwarp();
    }
};

// `Format` has `gain(length, distance, is_repeat)`, which is positive for a match that is worth its cost, and
// `add(taken, literals_at, literal_count, match)`, which the warp calls with the sequences of the lanes that took one.
template <class Format>
struct MatchFinder {
    static constexpr u32 CANDIDATES = 3;  // one from each table, and the last match's distance

    const u8* data;
    u32 starts_end, end;  // matches start before the one, and end by the other
    History& history;
    Format& format;
    u32 anchor, last_distance;  // where the literals start that no sequence has yet

    // Returns where the last literals start. Matches may refer to `lead` bytes before `begin`.
    METHOD u32 run(u32 begin, u32 lead) {
        for (u32 i = lane_id(); i < sizeof(History) / sizeof(uint4); i += WARP) ((uint4*)&history)[i] = uint4{};
        __syncwarp();
        for (u32 first = begin - lead; first < begin; first += WARP) {
            const u32 at = first + lane_id();
            Hashes hashes;
            hashes.compute(at < begin ? load_eight(data + at) : 0);
            hashes.record(history, at, at < begin);
        }
        anchor = begin, last_distance = 0;
        for (u32 first = begin; first < starts_end; first = max(first + WARP, anchor)) search_window(first);
        return anchor;
    }

    METHOD u32 lane_length(u32 at, u64 bytes, u32 distance) const {
        if (!distance || distance > at || at >= starts_end) return 0;
        const u32 most = min(end - at, LANE_MATCH_BYTES);
        u32 length = equal_bytes(bytes, load_eight(data + at - distance));
        for (u32 compared = 8; length == compared && length < most; compared += 8)
            length += equal_bytes(load_eight(data + at + length), load_eight(data + at + length - distance));
        return min(length, most);
    }

    // Of a match that has at least LANE_MATCH_BYTES.
    METHOD u32 warp_length(u32 start, u32 distance) const {
        for (u32 first = start + LANE_MATCH_BYTES;; first += 8 * WARP) {
            const u32 at = first + 8 * lane_id();
            const u32 equal = at < end ? equal_bytes(load_eight(data + at), load_eight(data + at - distance)) : 0;
            if (const u32 ended = __ballot_sync(ALL_LANES, equal < 8)) {
                return min(__shfl_sync(ALL_LANES, at + equal, __ffs(ended) - 1), end) - start;
            }
        }
    }

    // The history may have lost a match's true start.
    METHOD u32 equal_bytes_before(u32 at, u32 distance, u32 most) const {
        if (!most || at - distance < 8) return 0;
        const u64 difference = load_eight(data + at - 8) ^ load_eight(data + at - 8 - distance);
        return min(u32(__clzll(difference)) / 8, most);
    }

    // Among the candidates that `lane` stopped comparing.
    METHOD Match longest(u32 start, u32 lane, const u32 (&unfinished)[CANDIDATES]) const {
        Match best = {};
#pragma unroll
        for (u32 i = 0; i < CANDIDATES; i++) {
            const u32 distance = __shfl_sync(ALL_LANES, unfinished[i], lane);
            if (!distance || distance == best.distance) continue;
            if (const u32 length = warp_length(start, distance); length > best.length) best = {length, distance};
        }
        return best;
    }

    METHOD void search_window(u32 first) {
        const u32 at = first + lane_id();
        const u64 bytes = at < starts_end ? load_eight(data + at) : 0;
        Hashes hashes;
        hashes.compute(bytes);
        u32 distances[CANDIDATES] = {last_distance, hashes.distance(history, 0, at), hashes.distance(history, 1, at)};
        Match own = {};
        int gain = 0;
        bool is_unfinished = false;
#pragma unroll
        for (u32 i = 0; i < CANDIDATES; i++) {
            const u32 length = lane_length(at, bytes, distances[i]);
            const int worth = length < SHORTEST_MATCH ? 0 : format.gain(length, distances[i], i == 0);
            if (worth > gain) gain = worth, own = {length, distances[i]};
            if (length < LANE_MATCH_BYTES) distances[i] = 0;
            else is_unfinished = true;
        }
        // A match gives way to a better one that starts a byte later.
        const bool yields = __shfl_down_sync(ALL_LANES, gain, 1) > gain && !is_unfinished;
        const u32 unfinished_lanes = __ballot_sync(ALL_LANES, is_unfinished);
        u32 open = __ballot_sync(ALL_LANES, gain > 0 && !yields) | unfinished_lanes, literals_at = 0;
        bool taken = false, is_inside = false;
        const bool has_any = open;
        while (open) {
            const u32 lane = __ffs(open) - 1, start = first + lane;
            Match match = {__shfl_sync(ALL_LANES, own.length, lane), __shfl_sync(ALL_LANES, own.distance, lane)};
            if (unfinished_lanes >> lane & 1) {
                match = longest(start, lane, distances);
                is_inside |= at > start && at < start + match.length;
            }
            if (lane == lane_id()) taken = true, literals_at = anchor, own = match;
            anchor = start + match.length, last_distance = match.distance;
            open &= ~lanes_below(anchor - first);
        }
        // Within a long match, a position would only hide the start of the same run.
        hashes.record(history, at, at < starts_end && !is_inside);
        if (!has_any) return;
        const u32 back = taken ? equal_bytes_before(at, own.distance, at - literals_at) : 0;
        format.add(taken, literals_at, taken ? at - back - literals_at : 0, {own.length + back, own.distance});
    }
};
