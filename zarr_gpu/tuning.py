"""The sizes at which the engine divides its work. They change its speed and memory, and never a value."""

from dataclasses import dataclass

from zarr_gpu.limits import KiB, MiB


@dataclass(slots=True)
class Tuning:
    """Tests shrink these, so that arrays of a few KiB take the paths of large ones."""

    #: The decoded bytes of a wave on the GPU. On an H100, waves of 64 MiB lose up to 30%.
    wave_bytes: int = 128 * MiB
    #: The decoded bytes that a host thread takes at a time, which costs some 0.1 ms to start. Their stored bytes stay
    #: in the processor's caches, and decoding starts with a slow store's first answers.
    host_batch_bytes: int = 4 * MiB
    #: Waking a thread takes about as long as decoding this much.
    thread_bytes: int = 128 * KiB
    #: The host decodes and gathers chunks up to this size in groups, with no Python for each. Larger ones gain nothing.
    small_chunk_bytes: int = 128 * KiB
    #: Such a group stays in the processor's caches.
    group_bytes: int = 2 * MiB
    #: A group costs about as much to start as this many single chunks.
    least_group_chunks: int = 8
    #: Of chunks that are too large for groups, only the wanted spans are decoded. Items this far apart are two spans.
    span_step_bytes: int = 64 * KiB
    #: Spans this close together are one. The kernel copies about this much in the time that one more read takes.
    span_gap_bytes: int = 4 * KiB
    #: What a codec's blocks are taken to hold until a chunk has been seen, as Blosc's do by default.
    codec_block_bytes: int = 128 * KiB
    #: Memory for a larger chunk is taken only once the store has said that it exists, and how large it is.
    unasked_bytes: int = 64 * MiB
    #: A smaller read does not ask whether its files are in the page cache.
    cold_read_bytes: int = 2 * MiB
    #: The disk is asked this far ahead of the host's decoding, and a batch more for each core.
    prefetch_bytes: int = 32 * MiB
    #: Shard indexes are fetched and dropped in batches, so that a read of many shards does not hold them all.
    index_batch_bytes: int = 32 * MiB
    #: Reads of one array that decode less are joined even if they share no chunk, since each costs about 0.1 ms.
    small_job_bytes: int = 512 * KiB
    #: A cache loads this much at a time, which keeps every core, or a slow store's requests, busy.
    cache_load_bytes: int = 64 * MiB
    #: A cache's slabs double from this size, so a small array takes little memory and a large one few allocations.
    least_slab_bytes: int = 1 * MiB
    #: Copying projections of one shape by one call costs as much as copying this many one by one.
    least_alike_projections: int = 8
    #: Listing more combinations of a projection's indexes than this takes longer than copying it on its own.
    most_listed_points: int = 256
    #: One NumPy call copies at most this many items through a temporary array.
    most_copied_items: int = 1 << 22
    #: With fewer items than this, arranging a copy takes longer than it saves.
    few_items: int = 8192
    #: The gather kernel counts within a projection in 32 bits.
    most_projection_items: int = 1 << 30
    #: A box that touches no more is planned with Python's integers, in less time than NumPy's calls take to start.
    few_chunks: int = 32
    #: The chunks of one plan: about 100 MiB of tables and keys, and still tens of waves of the smallest chunks.
    plan_chunks: int = 1 << 18
    #: Small chunks are scattered and encoded in stacks that fit a core's cache, with no Python for each.
    stack_bytes: int = 1 * MiB
    #: A mask that selects this many items is applied a box at a time, since a planned point takes about 100 bytes.
    large_mask_points: int = 1 << 20
    #: The items of such a box.
    mask_box_items: int = 1 << 22
    #: One array is assigned to another in blocks that keep every core, or several waves, busy.
    assigned_block_bytes: int = 256 * MiB
    #: The blocks of `copy` and `map_blocks`: a full wave, and its halo.
    block_bytes: int = 160 * MiB
    #: A listing of an array's objects holds this many keys at a time.
    listed_keys: int = 4096
    #: And this many chunks within shards.
    listed_chunks: int = 1 << 16
    #: Pageable memory crosses the bus at 8 GB/s and pinned at 54, but staging pays only on threads that each copy this.
    staging_thread_bytes: int = 1 * MiB
    #: So much of an array is in pinned staging memory at one time.
    staging_bytes: int = 32 * MiB


tuning = Tuning()
