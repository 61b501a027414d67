"""Small real reads and writes, in memory, whose values are compared."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from zarr_gpu.api.creating import create_array
from zarr_gpu.array import Array
from zarr_gpu.cli.diagnosis import Check
from zarr_gpu.codecs.device.decoding import device_decoder
from zarr_gpu.cuda.devices import resolve
from zarr_gpu.engine.consistency import read_consistently
from zarr_gpu.engine.device_read import DeviceRead
from zarr_gpu.engine.results import prepare_selection
from zarr_gpu.errors import DeviceError
from zarr_gpu.plan.selection import Selection
from zarr_gpu.tables import Values

# Between them they use our kernels, and nvCOMP's checksum and decoder.
_CODECS = {"zstd": "auto", "blosc-lz4": {"name": "blosc", "configuration": {"cname": "lz4"}}}


def cpu_trial() -> Check:
    return _tried("CPU", "reads and writes", lambda: _compare(np.asarray(_written("auto", device="cpu"))))


def gpu_trials(device: str) -> Iterator[Check]:
    start = _tried("CUDA", f"starts on {device}", partial(resolve, device))
    yield start
    if start.status == "ok":
        for name, codecs in _CODECS.items():
            yield _tried("decode", f"{name} on the GPU", partial(_decode, device, codecs))
        write = partial(_written, "auto", device=device, encode="device")
        yield _tried("encode", "zstd on the GPU", lambda: _compare(np.asarray(write())))


def _tried(name: str, detail: str, trial: Callable[[], object]) -> Check:
    try:
        trial()
    except Exception as error:  # a broken installation raises anything, and saying so is the job
        return Check(name, "problem", f"{type(error).__name__}: {' '.join(str(error).split())}")
    return Check(name, "ok", detail)


def _sample() -> Values:
    return (np.arange(64 * 128) // 7 % 300).astype("uint16").reshape(64, 128)


def _written(codecs: Any, **options: Any) -> Array:
    values = _sample()
    array = create_array(None, shape=values.shape, dtype=values.dtype, chunks=(32, 64), compressors=codecs, **options)
    array[...] = array.xp.asarray(values)
    return array


def _decode(device: str, codecs: Any) -> None:
    """By the device route alone: an ordinary read would let the host cover for a decoder that fails."""
    gpu, stored = resolve(device), _written(codecs, device="cpu")._stored
    assert gpu is not None
    stored = replace(stored, options=replace(stored.options, device=device))
    pending, decoder = (
        prepare_selection(stored, Selection.whole(stored.metadata.shape)),
        device_decoder(stored.layout.chain),
    )
    with gpu.activate():
        if read_consistently([pending.job], lambda found: DeviceRead(gpu, decoder, found).run()):
            raise DeviceError("the GPU refused a sound chunk")
    _compare(gpu.download(pending.result()))


def _compare(values: Values) -> None:
    if not np.array_equal(values, _sample()):
        raise DeviceError("the values that were read differ from those that were written")
