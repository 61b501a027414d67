// Copies projections between chunks and an array, in either direction: crop, transpose, byte swap, fill, scale and cast.
//
// A thread moves a group: up to GROUP neighbours along the projection's first dimension, which is the fastest in the
// target. Groups start at aligned target addresses, so all but the ends of a line are stored as one word.
// A warp moves a tile: up to TILE_GROUPS groups of one projection. `engine/piece_table.py` makes the table.

typedef Number<FROM> From;
typedef Number<TO> To;
typedef Number<WORKING> Working;

constexpr u32 GROUP = 16 / (sizeof(From) > sizeof(To) ? sizeof(From) : sizeof(To));

// The table is a column after another: these, then the four of each dimension.
enum Column { FIRST_TILE, GROUPS, LINE_GROUPS, ROW, CHUNK_BYTES, SOURCE, TARGET, PROJECTION_COLUMNS };
enum DimColumn { COUNT, FIRST, SOURCE_STRIDE, TARGET_STRIDE, DIM_COLUMNS };

struct Point { i64 source, target; };

struct Scaling {
    Working scale, offset;

    METHOD Working operator()(Working value) const { return add_rn(mul_rn(value, scale), offset); }
};

struct Gather {
    DeviceBatch rows;  // SOURCE counts from the row's address; with no rows it is the address
    const i64* table;
    const Point* points;
    const Scaling* scalings;
    u64 picked_dims;  // a bit for each dimension whose items are listed in `points`
    u64 fill[2];
    u32 projections, tiles, dims;
    u32 channel_dim;  // whose position in the target chooses the scaling; `dims` if none does
    u32 grouped;      // otherwise a group is one item
    u32 fills_all, swaps_source, swaps_target;
};

template <u32 BYTES>
using Word = typename Nth<(BYTES > 1) + (BYTES > 2) + (BYTES > 4) + (BYTES > 8), u8, u16, u32, uint2, uint4>::Type;

template <class T> struct Group { T items[GROUP]; };
template <class T> using GroupWord = Word<sizeof(Group<T>)>;

struct Dim { u32 count; i64 first, source_stride, target_stride; };
struct Place { u64 source, target; i64 channel; };

struct Projection {
    const i64* fields;
    u64 column_length;

    METHOD i64 operator[](u32 column) const { return __ldg(fields + column * column_length); }

    METHOD Dim dim(u32 number) const {
        Projection own = {fields + (PROJECTION_COLUMNS + number * DIM_COLUMNS) * column_length, column_length};
        return {u32(own[COUNT]), own[FIRST], own[SOURCE_STRIDE], own[TARGET_STRIDE]};
    }
};

DEVICE Projection projection_of(const Gather& gather, u32 tile) {
    u32 low = 0;
    for (u32 high = gather.projections; high - low > 1;) {
        u32 middle = low + (high - low) / 2;
        if (__ldg(gather.table + middle) <= tile) low = middle;
        else high = middle;
    }
    return {gather.table + low, gather.projections};
}

DEVICE void advance(const Gather& gather, Place& place, const Dim& dim, u32 number, u32 index) {
    Point point = {dim.first + index, dim.first + index};
    if (gather.picked_dims >> number & 1) point = gather.points[point.source];
    place.source += point.source * dim.source_stride;
    place.target += point.target * dim.target_stride;
    if (SCALES && number == gather.channel_dim) place.channel = point.target;
}

// The remainder; `rest` becomes the quotient.
DEVICE u32 split_off(u32& rest, u32 count) {
    u32 whole = rest;
    rest /= count;
    return whole - rest * count;
}

// A chunk that was stored uncompressed may start at any byte.
template <class T>
static __device__ __noinline__ T load_unaligned(u64 address) {
    T item;
    memcpy(&item, (const u8*)address, sizeof(T));
    return item;
}

template <class T>
static __device__ __noinline__ void store_unaligned(u64 address, T item) { memcpy((u8*)address, &item, sizeof(T)); }

// Of the group at `address`, only items `begin` to `end` exist.
DEVICE GroupWord<From> load_group(u64 address, i64 stride, u32 begin, u32 end) {
    if (end - begin == GROUP && (GROUP == 1 || stride == sizeof(From)) && address % sizeof(Group<From>) == 0)
        return __ldg((const GroupWord<From>*)address);
    Group<From> group = {};
    bool aligned = (address | stride) % alignof(From) == 0;
#pragma unroll
    for (u32 i = 0; i < GROUP; i++, address += stride)
        if (i >= begin && i < end) group.items[i] = aligned ? *(const From*)address : load_unaligned<From>(address);
    return same_bits<GroupWord<From>>(group);
}

DEVICE void store_group(u64 address, GroupWord<To> word, u32 begin, u32 end) {
    if (end - begin == GROUP && address % sizeof(word) == 0) {
        *(GroupWord<To>*)address = word;
        return;
    }
    Group<To> group = same_bits<Group<To>>(word);
#pragma unroll
    for (u32 i = 0; i < GROUP; i++) {
        if (i < begin || i >= end) continue;
        if (address % alignof(To) == 0) ((To*)address)[i] = group.items[i];
        else store_unaligned(address + i * sizeof(To), group.items[i]);
    }
}

template <class T>
DEVICE GroupWord<T> swapped_group(GroupWord<T> word) {
    Group<T> group = same_bits<Group<T>>(word);
#pragma unroll
    for (u32 i = 0; i < GROUP; i++) group.items[i] = byte_swapped(group.items[i]);
    return same_bits<GroupWord<T>>(group);
}

DEVICE GroupWord<To> converted_group(const Gather& gather, GroupWord<From> word, i64 channel) {
    Group<From> from = same_bits<Group<From>>(word);
    Group<To> to;
    Scaling scaling = SCALES ? gather.scalings[channel] : Scaling{};
#pragma unroll
    for (u32 i = 0; i < GROUP; i++) {
        if constexpr (SCALES != 0) to.items[i] = convert<To>(scaling(convert<Working>(from.items[i])));
        else to.items[i] = convert<To>(from.items[i]);
    }
    return same_bits<GroupWord<To>>(to);
}

// The host repeats the fill value through all 16 bytes.
DEVICE GroupWord<From> fill_group(const Gather& gather) {
    u64 fill[2] = {gather.fill[0], gather.fill[1]};
    GroupWord<From> word;
    memcpy(&word, fill, sizeof(word));
    return word;
}

DEVICE void move_group(const Gather& gather, Place place, const Dim& line, u32 number, bool fills) {
    u32 begin = 0, end = 1;
    advance(gather, place, line, 0, gather.grouped ? 0 : number);
    if (gather.grouped) {
        i32 first = number * GROUP - u32(place.target / sizeof(To) % GROUP);  // negative in an unaligned line's first
        if (first >= i32(line.count)) return;
        begin = max(-first, 0), end = min(line.count - first, GROUP);
        place.source += first * line.source_stride;
        place.target += first * i64(sizeof(To));
    }
    GroupWord<From> loaded = fills ? fill_group(gather) : load_group(place.source, line.source_stride, begin, end);
    if (gather.swaps_source && !fills) loaded = swapped_group<From>(loaded);
    GroupWord<To> converted = converted_group(gather, loaded, place.channel);
    store_group(place.target, gather.swaps_target ? swapped_group<To>(converted) : converted, begin, end);
}

KERNEL(THREADS) gather_projections(const Gather gather) {
    u32 tile = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP;
    if (tile >= gather.tiles) return;
    Projection projection = projection_of(gather, tile);
    Place corner = {u64(projection[SOURCE]), u64(projection[TARGET]), 0};
    bool fills = gather.fills_all;
    if (gather.rows.count) {
        u64 row = projection[ROW];
        i32 status = gather.rows.statuses[row];
        if (status >= REJECTED) return;
        fills = status == MISSING;
        if (!fills && gather.rows.sizes[row] != projection[CHUNK_BYTES]) return gather.rows.reject(row);
        if (!fills) corner.source += u64(gather.rows.addresses[row]);
    }
    // Three dimensions stay in registers. Few projections have more.
    Dim line = projection.dim(0), plane = projection.dim(1), volume = projection.dim(2);
    u32 line_groups = projection[LINE_GROUPS], first = (tile - u32(projection[FIRST_TILE])) * TILE_GROUPS;
    u32 end = min(first + TILE_GROUPS, u32(projection[GROUPS]));
#pragma unroll 1
    for (u32 group = first + lane_id(); group < end; group += WARP) {
        Place place = corner;
        u32 rest = group, in_line = split_off(rest, line_groups);
        advance(gather, place, plane, 1, split_off(rest, plane.count));
        advance(gather, place, volume, 2, gather.dims == 3 ? rest : split_off(rest, volume.count));
#pragma unroll 1
        for (u32 number = 3; number < gather.dims; number++) {
            Dim dim = projection.dim(number);
            advance(gather, place, dim, number, split_off(rest, dim.count));
        }
        move_group(gather, place, line, in_line, fills);
    }
}
