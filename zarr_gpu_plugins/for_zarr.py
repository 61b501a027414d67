"""The codec pipeline for zarr-python. It imports the engine only for an array that uses it."""

import warnings
from collections.abc import Iterable
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zarr_gpu.integrations.zarr_pipeline import Binding


class _StandIn:
    """The base class beside a zarr-python that lacks the one we extend. It gives every array the default pipeline."""

    @classmethod
    def from_codecs(cls, *args: Any, **kwargs: Any) -> Any:
        from zarr import config

        return resolve_name(config.defaults[0]["codec_pipeline"]["path"]).from_codecs(*args, **kwargs)


try:
    _Base: Any = resolve_name("zarr.core.codec_pipeline:BatchedCodecPipeline")
except (ImportError, AttributeError):
    _Base = _StandIn


class ZarrGpuCodecPipeline(_Base):  # type: ignore[misc]
    """A codec pipeline that makes zarr-python read and write its chunks with this library's engine.

    Choose it by zarr-python's setting `codec_pipeline.path`; zarr-python then makes one for each array. Whatever the
    engine cannot serve goes to the base class, which is zarr-python's own pipeline.

    Examples
    --------
    >>> import zarr
    >>> with zarr.config.set({"codec_pipeline.path": "zarr_gpu.ZarrGpuCodecPipeline"}):
    ...     array = zarr.create_array("counts.zarr", shape=(4,), chunks=(2,), dtype="int32")
    >>> array[:3] = 7
    >>> array[:].tolist()
    [7, 7, 7, 0]
    """

    __module__ = "zarr_gpu"  # zarr-python knows a pipeline by its module and name

    _binding: "Binding | None" = None

    @classmethod
    def from_array_metadata_and_store(cls, array_metadata: Any, store: Any) -> Any:
        """Make the pipeline of an array. zarr-python calls this when it opens or creates one.

        Parameters
        ----------
        array_metadata : zarr.core.metadata.ArrayMetadata
            The array's metadata.
        store : zarr.abc.store.Store
            Unused, since each chunk comes with its store.

        Returns
        -------
        ZarrGpuCodecPipeline
            The pipeline.

        Raises
        ------
        NotImplementedError
            After a `RuntimeWarning`, if the engine cannot run on this system or beside this zarr-python, which then
            goes on without it.
        """
        try:
            import zarr_gpu  # noqa: F401  # Python would lock a submodule first, and another thread may need it
            from zarr_gpu.integrations.zarr_pipeline import Binding
            from zarr_gpu.zarr_compat import pipeline_factory

            make = pipeline_factory()
        except Exception as error:
            warnings.warn(f"zarr_gpu leaves the chunks to zarr-python: {error!r}", RuntimeWarning, stacklevel=2)
            raise NotImplementedError from error
        pipeline = make(array_metadata)
        if isinstance(pipeline, ZarrGpuCodecPipeline):
            object.__setattr__(pipeline, "_binding", Binding(array_metadata))  # the base class is frozen
        return pipeline

    async def read(self, batch_info: Iterable[Any], out: Any, drop_axes: tuple[int, ...] = (), **more: Any) -> Any:
        """Read a batch of chunks into a buffer. zarr-python calls this for each selection.

        Parameters
        ----------
        batch_info : iterable of tuple
            For each chunk, its key, its description, and the selections in it and in `out`.
        out : zarr.abc.buffer.NDBuffer
            Receives the values.
        drop_axes : tuple of int
            The axes of the chunks that `out` lacks.
        **more
            Keywords of a later zarr-python. With any, its own pipeline serves the batch.

        Returns
        -------
        tuple
            Each chunk's status with `read_missing_chunks=False`, where zarr-python looks at it. Else it may be empty.

        Raises
        ------
        CorruptChunkError
            If a chunk is damaged.
        """
        batch = list(batch_info)
        fallback = partial(super().read, batch, out, drop_axes, **more)
        return await (fallback() if more or not self._binding else self._binding.read(batch, out, drop_axes, fallback))

    async def write(self, batch_info: Iterable[Any], value: Any, drop_axes: tuple[int, ...] = (), **more: Any) -> Any:
        """Write a buffer to a batch of chunks. zarr-python calls this for each assignment.

        Parameters
        ----------
        batch_info : iterable of tuple
            For each chunk, its key, its description, and the selections in it and in `value`.
        value : zarr.abc.buffer.NDBuffer
            The values.
        drop_axes : tuple of int
            The axes of the chunks that `value` lacks.
        **more
            Keywords of a later zarr-python. With any, its own pipeline serves the batch.

        Raises
        ------
        ValueError
            If a filter would not give the values back.
        """
        batch = list(batch_info)
        fallback = partial(super().write, batch, value, drop_axes, **more)
        if more or not self._binding:
            return await fallback()
        return await self._binding.write(batch, value, drop_axes, fallback)
