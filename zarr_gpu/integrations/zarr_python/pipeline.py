"""The pipeline. A batch becomes one read or write of the engine, on other threads than the event loop's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast

import numpy as np
import zarr
from zarr.core.array import create_codec_pipeline
from zarr.core.codec_pipeline import BatchedCodecPipeline

from zarr_gpu.cuda.arrays import as_array, gpu_of, is_device_array
from zarr_gpu.engine.background import read_in_background
from zarr_gpu.engine.results import prepare_selection
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.engine.write import write_selection
from zarr_gpu.errors import NodeNotFoundError
from zarr_gpu.integrations.zarr_python.batches import Entry
from zarr_gpu.integrations.zarr_python.binding import Binding, is_standard
from zarr_gpu.metadata.dtypes import native
from zarr_gpu.options import Options
from zarr_gpu.plan.selection import Selection


@dataclass(frozen=True)
class ZarrGpuCodecPipeline(BatchedCodecPipeline):
    """Use it with `zarr.config.set({"codec_pipeline.path": "zarr_gpu.ZarrGpuCodecPipeline"})`.

    Whatever the engine cannot do is left to the base class, which is zarr-python's default pipeline.
    """

    __module__ = "zarr_gpu"  # zarr-python knows a pipeline by its module and name

    binding: Binding | None = field(default=None, compare=False, repr=False)

    @classmethod
    def from_array_metadata_and_store(cls, array_metadata: Any, store: Any) -> Self:
        return replace(cast(Self, create_codec_pipeline(array_metadata)), binding=Binding(array_metadata))

    async def read(self, batch_info: Iterable[Any], out: Any, drop_axes: tuple[int, ...] = ()) -> Any:
        """Returns each chunk's status only where zarr-python looks at it: with `read_missing_chunks=False`."""
        entries = list(map(Entry._make, batch_info))
        found = self._locate(entries, out, drop_axes)
        if found is None or found[1].shape != out.shape:
            return await super().read(cast(Any, entries), out, drop_axes)
        stored, selection = found
        try:
            await read_in_background(
                lambda values: prepare_selection(stored, selection, out=values).run(),
                stored.options.device,
                out.as_ndarray_like(),
                None,
            )
        except NodeNotFoundError:  # zarr-python lists all that are missing, and does not count those within a shard
            return await super().read(cast(Any, entries), out, drop_axes)
        return ({"status": "present"},) * len(entries) if stored.options.missing == "raise" else ()

    async def write(self, batch_info: Iterable[Any], value: Any, drop_axes: tuple[int, ...] = ()) -> None:
        entries = list(map(Entry._make, batch_info))
        found = None if self.binding and self.binding.asks_for_chunk_order else self._locate(entries, value, drop_axes)
        if found is None or value.shape not in ((), found[1].shape) or entries[0].path.store.read_only:
            return await super().write(cast(Any, entries), value, drop_axes)
        stored, selection = found
        await read_in_background(
            lambda values: write_selection(stored, selection, values),
            stored.options.device,
            value.as_ndarray_like(),
            None,
        )
        return None

    def _locate(
        self, entries: Sequence[Entry], buffer: Any, drop_axes: Sequence[int]
    ) -> tuple[StoredArray, Selection] | None:
        if self.binding is None or not entries or zarr.config.get("codec_pipeline.max_decompressed_nbytes", None):
            return None
        spec, values = entries[0].spec, buffer.as_ndarray_like()
        if not all(map(is_standard, (buffer, *spec.prototype))):
            return None
        if not (isinstance(values, np.ndarray) or is_device_array(values)):
            return None
        options = Options(
            read_only=False,
            device=repr(gpu_of(as_array(values))) if is_device_array(values) else "cpu",
            missing="fill" if getattr(spec.config, "read_missing_chunks", True) else "raise",
            durable=False,  # as zarr-python's own writes are
            write_empty_chunks=spec.config.write_empty_chunks,
        )
        found = self.binding.locate(entries, drop_axes, options)
        return found if found and native(values.dtype) == found[0].metadata.dtype else None
