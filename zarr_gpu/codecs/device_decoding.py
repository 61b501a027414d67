"""What the codecs' device decoders share.

A wave of chunks is a `DeviceBatch`: tables on the device with the address, size and status of each chunk, called a row.
A `StageDecoder` turns one such batch into the next, and a `DeviceDecoder` runs those of a chain. No decoder trusts its
input. It marks a row that it cannot decode as REJECTED, and the host then decodes that chunk or names the damage.

The rest is what a stage is built from: a `Step` from rows to new rows, `StreamDecoder` for a compressor,
`ElementDecoder` for arithmetic on items, and `PluginDecoder` for a device form that is written with CuPy.
"""

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from zarr_gpu.codecs.batch import Size
from zarr_gpu.cuda import nvcomp
from zarr_gpu.cuda.arrays import address_of
from zarr_gpu.cuda.numbers import NUMBER_TYPES
from zarr_gpu.cuda.program import Kernel, Program, ceil_div, words
from zarr_gpu.cuda.workspace import ALLOCATION_BYTES, ROW_ALIGNMENT, BatchArgument, DeviceBatch, Workspace
from zarr_gpu.limits import KiB
from zarr_gpu.tables import Table, sort_rows

ROW_THREADS, PART_THREADS = 128, 256
# A thread block's share of a row: small enough that one chunk of 8 MiB fills an H100.
PART_BYTES = 16 * KiB
# The most that `open_step` takes for a row beyond its capacity.
STEP_BYTES = 2 * ALLOCATION_BYTES + ROW_ALIGNMENT + 16
# Every decompressor counts in 31 bits.
MAX_STREAM_BYTES = (1 << 31) - 1
# A stream's row in `Streams`.
STREAM_TABLE_BYTES = 36
# What `decompress_with_nvcomp` takes beside nvCOMP's scratch: a size, a status and a sink for each stream, and five
# allocations, of which one holds the stand-in.
NVCOMP_STREAM_BYTES, NVCOMP_FIXED_BYTES = 13, 5 * ALLOCATION_BYTES + 10


class StageDecoder(Protocol):
    """One codec's decoder. `capacities` bounds each row's decoded size. Rows that fail or outgrow it are rejected."""

    @property
    def programs(self) -> Sequence[Program]:
        """The programs that it launches on ordinary chunks, so that they can be compiled ahead."""

    def scratch_bytes(self, capacities: Table) -> Table:
        """The device memory that each row needs, its output included."""

    def decode(self, work: Workspace, rows: DeviceBatch, capacities: Table) -> DeviceBatch:
        """Queue the decoding on the workspace's stream, and return the rows that will hold the results."""


class DeviceDecoder:
    """A chain's decoders. It holds no device state, so threads and devices may share it.

    `stages` has each codec's decoder and its `encoded_bound`, in encoding order.
    """

    def __init__(self, stages: Sequence[tuple[StageDecoder, Callable[[Table], Table]]]) -> None:
        self._stages = stages
        self.programs = [program for decoder, _ in stages for program in decoder.programs]

    def scratch_bytes(self, decoded_bytes: Table) -> Table:
        """All the device memory that each chunk needs beyond its stored bytes, its output included."""
        total = np.zeros_like(decoded_bytes)
        for decoder, capacities in self._with_capacities(decoded_bytes):
            total += decoder.scratch_bytes(capacities)
        return total

    def decode(
        self, work: Workspace, rows: DeviceBatch, decoded_bytes: Table, hulls: Table | None = None
    ) -> DeviceBatch:
        """Queue each stage's decoding, and return the rows that will hold the chunks.

        Rows lie at any address. The gather rejects those of another size than `decoded_bytes`. `hulls` has for each row
        the start and stop of the wanted decoded bytes. The last stage may skip others.
        """
        if not rows.count:
            return rows
        for later, (decoder, capacities) in reversed(list(enumerate(self._with_capacities(decoded_bytes)))):
            if hulls is not None and not later:
                rows = replace(rows, wanted=work.upload(hulls))
            rows = decoder.decode(work, rows, capacities)
        return rows

    def _with_capacities(self, sizes: Table) -> Iterator[tuple[StageDecoder, Table]]:
        """Pair each decoder with its rows' decoded sizes, in encoding order. After a compressor those are bounds."""
        for decoder, encoded_bound in self._stages:
            yield decoder, sizes
            sizes = encoded_bound(sizes)


class Step(ctypes.Structure):
    """A row in and a row out for each chunk. Each row is spread over `parts` thread blocks."""

    _fields_ = (("rows", BatchArgument), *words("targets", "target_sizes"), ("parts", ctypes.c_uint32))

    def results(self, bounds: Table) -> DeviceBatch:
        return DeviceBatch(self.rows.count, self.targets, self.target_sizes, self.rows.statuses, bounds)


class Resizing(ctypes.Structure):
    _fields_ = (("step", Step), *words("source_unit", "target_unit"))


def step_program(*files: str, constants: Mapping[str, int] | None = None) -> Program:
    """Declare a program whose kernels may use `Step`."""
    return Program(["step.cu", *files], {"ROW_THREADS": ROW_THREADS, "PART_THREADS": PART_THREADS, **(constants or {})})


SIZES_PROGRAM = step_program("step_sizes.cu")
_SIZE_TARGETS = SIZES_PROGRAM.kernel("size_targets", Resizing)


def count_parts(count: int, largest: int, total: int) -> int:
    """Thread blocks for each of `count` rows. One large row among many small ones must not swell the grid."""
    return max(1, ceil_div(min(largest, 8 * total // count), PART_BYTES))


def open_step(work: Workspace, rows: DeviceBatch, capacities: Table, targets: Table | None = None) -> Step:
    """A step from `rows` to `targets`, which are allocated unless given."""
    table = work.upload(np.array([work.allocate_rows(capacities) if targets is None else targets, capacities]))
    parts = count_parts(rows.count, int(capacities.max()), int(capacities.sum()))
    return Step(rows.argument, table, table + 8 * rows.count, parts)


def open_view(work: Workspace, rows: DeviceBatch, sizes: Table) -> Step:
    """A step whose kernel points the targets into the sources."""
    return open_step(work, rows, sizes, np.zeros_like(sizes))


def launch_threads(work: Workspace, kernel: Kernel, threads: int, /, **fields: Any) -> None:
    """Launch a kernel that takes a thread, or a warp, for each row."""
    work.launch(kernel, ceil_div(threads, ROW_THREADS), ROW_THREADS, **fields)


def launch_parts(work: Workspace, kernel: Kernel, step: Step, **fields: Any) -> None:
    """Launch a kernel that spreads each row over `step.parts` thread blocks."""
    work.launch(kernel, step.rows.count * step.parts, PART_THREADS, step=step, **fields)


def size_targets(work: Workspace, step: Step, source_unit: int = 1, target_unit: int = 1) -> None:
    """Set the sizes that a codec of fixed ratio gives. Reject rows that end in part of a unit, or do not fit."""
    launch_threads(work, _SIZE_TARGETS, step.rows.count, step=step, source_unit=source_unit, target_unit=target_unit)


class Streams(ctypes.Structure):
    """A decompressor's work: compressed streams, each of which belongs to one of `rows`."""

    _fields_ = (*words("sources", "sizes", "targets", "capacities", "owners", "count"), ("rows", BatchArgument))

    @classmethod
    def allocate(cls, work: Workspace, count: int, owners: DeviceBatch) -> "Streams":
        table = work.allocate(STREAM_TABLE_BYTES * count) if count else 0
        return cls(*(table + 8 * count * column for column in range(5)), count, owners.argument)


class Load(NamedTuple):
    """Bounds on the decoded bytes of some streams."""

    streams: int
    total: int
    largest: int


class Outcome(NamedTuple):
    """Where a decompressor reports on each stream."""

    written: int  # u64
    failures: int  # i32, zero for success


class Decompressor(Protocol):
    """Decodes a table of streams, which may be whole chunks or parts of a container such as Blosc."""

    @property
    def programs(self) -> Sequence[Program]: ...

    def scratch_bound(self, streams: Size | int, total: Size, largest: Size) -> Size:
        """The most that `decompress` allocates. For many streams, the sum of their own bounds is enough too."""

    def decompress(self, work: Workspace, streams: Streams, load: Load) -> Outcome:
        """Streams of size zero are not read, and fail or are rejected."""


class Listing(ctypes.Structure):
    _fields_ = (("step", Step), ("streams", Streams), *words("prefixed"))


class StandIns(ctypes.Structure):
    _fields_ = (("streams", Streams), *words("stream", "size", "sinks"))


class Verdicts(ctypes.Structure):
    _fields_ = (("streams", Streams), *words("written", "failures", "exact"))


STREAMS_PROGRAM = step_program("stream_table.cu", "streams.cu", constants={"MAX_STREAM_BYTES": MAX_STREAM_BYTES})
_LIST_ROWS = STREAMS_PROGRAM.kernel("list_rows", Listing)
_SETTLE_STREAMS = STREAMS_PROGRAM.kernel("settle_streams", Verdicts)
_STAND_IN = STREAMS_PROGRAM.kernel("stand_in", StandIns)


def decompress_with_nvcomp(
    work: Workspace, codec: nvcomp.Codec, streams: Streams, load: Load, stand_in: bytes
) -> Outcome:
    """Streams of size zero are rejected. nvCOMP gets `stand_in` in their place, which must decode to one byte."""
    source, sinks = work.upload(np.frombuffer(stand_in, np.uint8)), work.allocate(streams.count)
    launch_threads(work, _STAND_IN, streams.count, streams=streams, stream=source, size=len(stand_in), sinks=sinks)
    tables = streams.sources, streams.sizes, streams.targets, streams.capacities
    return Outcome(*nvcomp.decompress(work, codec, streams.count, *tables, load.largest, load.total))


def decode_streams(work: Workspace, decompressor: Decompressor, streams: Streams, load: Load, exact: bool) -> None:
    """Decompress, and reject the rows of streams that fail.

    The streams' capacities become their decoded sizes. If `exact`, a stream that does not fill its capacity fails.
    """
    outcome = decompressor.decompress(work, streams, load)
    launch_threads(work, _SETTLE_STREAMS, streams.count, streams=streams, exact=exact, **outcome._asdict())


@dataclass(frozen=True)
class StreamDecoder:
    """The decoder of a codec whose every chunk is one stream."""

    decompressor: Decompressor
    prefixed: bool = False  # each row starts with its decoded size, in four bytes

    @property
    def programs(self) -> Sequence[Program]:
        return STREAMS_PROGRAM, *self.decompressor.programs

    def scratch_bytes(self, capacities: Table) -> Table:
        tables = STEP_BYTES + ALLOCATION_BYTES + STREAM_TABLE_BYTES
        return capacities + tables + self.decompressor.scratch_bound(1, capacities, capacities)

    def decode(self, work: Workspace, rows: DeviceBatch, capacities: Table) -> DeviceBatch:
        step = open_step(work, rows, capacities)
        streams = Streams.allocate(work, rows.count, rows)
        launch_threads(work, _LIST_ROWS, rows.count, step=step, streams=streams, prefixed=self.prefixed)
        load = Load(rows.count, int(capacities.sum()), min(int(capacities.max()), MAX_STREAM_BYTES))
        decode_streams(work, self.decompressor, streams, load, exact=False)
        return DeviceBatch(rows.count, step.targets, streams.capacities, rows.statuses, capacities)


class ElementType(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint32) for name in ("code", "bytes", "swapped"))

    @classmethod
    def of(cls, dtype: np.dtype[Any]) -> "ElementType":
        return cls(NUMBER_TYPES.index(dtype.name), dtype.itemsize, not dtype.isnative)


class FilterArgument(ctypes.Structure):
    _fields_ = (
        ("step", Step),
        *((name, ElementType) for name in ("source", "working", "target")),
        *words("scale", "offset", "part_sums"),
    )


_MAPS = step_program("numbers.cu", "elements.cu", "filters.cu")
ASTYPE = _MAPS.kernel("decode_astype", FilterArgument)
FIXED_SCALE_OFFSET = _MAPS.kernel("decode_fixed_scale_offset", FilterArgument)
FLOAT_SCALE_OFFSET = _MAPS.kernel("decode_float_scale_offset", FilterArgument)
INTEGER_SCALE_OFFSET = _MAPS.kernel("decode_integer_scale_offset", FilterArgument)


@dataclass(frozen=True)
class ElementDecoder:
    """Maps items of type `source` to `target`, computing in `working`, and equals the host form bit for bit.

    A chunk for which NumPy's result depends on the processor, such as a float cast to an integer that cannot hold it,
    is rejected, so the host decides.
    """

    kernel: Kernel
    source: np.dtype[Any]
    working: np.dtype[Any]
    target: np.dtype[Any]
    scale: float = 0
    offset: float = 0

    @staticmethod
    def takes(*dtypes: np.dtype[Any]) -> bool:
        """Whether the kernels know these types: NumPy's booleans, integers and floats."""
        return all(dtype.char in "?bhilqBHILQefd" for dtype in dtypes)

    @classmethod
    def cast(cls, source: np.dtype[Any], target: np.dtype[Any]) -> "ElementDecoder | None":
        return cls(ASTYPE, source, target, target) if cls.takes(source, target) else None

    @property
    def programs(self) -> Sequence[Program]:
        return SIZES_PROGRAM, self.kernel.program

    def scratch_bytes(self, capacities: Table) -> Table:
        return capacities + STEP_BYTES

    def decode(self, work: Workspace, rows: DeviceBatch, capacities: Table) -> DeviceBatch:
        step = open_step(work, rows, capacities)
        size_targets(work, step, self.source.itemsize, self.target.itemsize)
        self._launch(work, step, self._fields)
        return step.results(capacities)

    @cached_property
    def _fields(self) -> dict[str, Any]:
        types = {name: ElementType.of(getattr(self, name)) for name in ("source", "working", "target")}
        with np.errstate(over="ignore"):  # as on the host, a number too large for float16 becomes infinite
            numbers = {name: self.working.type(getattr(self, name)).tobytes() for name in ("scale", "offset")}
        return types | {name: int.from_bytes(bits, "little") for name, bits in numbers.items()}

    def _launch(self, work: Workspace, step: Step, fields: dict[str, Any]) -> None:
        launch_parts(work, self.kernel, step, **fields)


class Matrix(ctypes.Structure):
    _fields_ = (("step", Step), *words("chosen", "bytes", "lines", "width", "sizes", "exact"))


_PLUGIN_PROGRAM = step_program("plugin.cu")
_PACK_ROWS = _PLUGIN_PROGRAM.kernel("pack_rows", Matrix)
_ADOPT_ROWS = _PLUGIN_PROGRAM.kernel("adopt_rows", Matrix)


@dataclass(frozen=True)
class PluginDecoder:
    """Runs `Codec.device` on CuPy matrices, once for all chunks of one size."""

    device: Callable[[Any, Any, Any], Any]
    encoded_bytes: Callable[[int], int | None]
    encoded_bound: Callable[[Any], Any]
    #: False after a compressor, where a row's capacity is only a bound on its decoded size.
    has_known_sizes: bool
    programs = (_PLUGIN_PROGRAM,)

    def scratch_bytes(self, capacities: Table) -> Table:
        return self.encoded_bound(capacities) + capacities + (STEP_BYTES + 4 * ALLOCATION_BYTES + 16)

    def decode(self, work: Workspace, rows: DeviceBatch, capacities: Table) -> DeviceBatch:
        step = open_view(work, rows, capacities)
        order, starts = sort_rows([capacities], rows.count)
        chosen, firsts = work.upload(order), np.flatnonzero(starts).tolist()
        with work.gpu.using(work.stream):
            for first, stop in zip(firsts, [*firsts[1:], rows.count], strict=True):
                self._decode_alike(work, step, chosen + 8 * first, stop - first, int(capacities[order[first]]))
        return step.results(capacities)

    def _decode_alike(self, work: Workspace, step: Step, chosen: int, count: int, capacity: int) -> None:
        width, has_fixed_ratio = int(self.encoded_bound(capacity)), self.encoded_bytes(capacity) is not None
        exact = has_fixed_ratio and self.has_known_sizes
        encoded, decoded = (work.array(count * size).reshape(count, size) for size in (width, capacity))
        sizes = work.array(8 * count).view(np.int64)
        shared: dict[str, Any] = {"step": step, "chosen": chosen, "lines": count}
        packing = {"bytes": address_of(encoded), "width": width, "sizes": address_of(sizes), "exact": exact}
        work.launch(_PACK_ROWS, count * step.parts, PART_THREADS, **shared, **packing)
        written = self.device(encoded, sizes, decoded)
        if written is None and has_fixed_ratio and not exact:
            written = (sizes == width) * (capacity + 1) - 1  # only a full row can have filled its own
        if written is not None:
            sizes[...] = written.astype(np.int64)  # the kernel takes a negative one for too large
            shared["sizes"] = address_of(sizes)
        launch_threads(work, _ADOPT_ROWS, count, bytes=address_of(decoded), width=capacity, **shared)
