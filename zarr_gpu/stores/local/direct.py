"""A folder whose files go to and from device memory directly. Only the moving of bytes differs from `LocalStore`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import groupby
from typing import Any, cast

from zarr_gpu.cuda.storage import DeviceBytes, read_ranges, write_range
from zarr_gpu.stores.base import Answers, Parts, Reader, Requests, Writer
from zarr_gpu.stores.filling import Copy, Filling
from zarr_gpu.stores.keys import check_keys
from zarr_gpu.stores.local.reader import LocalReader
from zarr_gpu.stores.local.store import LocalStore
from zarr_gpu.stores.local.writer import LocalWriter
from zarr_gpu.tables import Bytes
from zarr_gpu.threads import parallel_map


class GpuDirectStore(LocalStore):
    """A `LocalStore` that uses GPUDirect Storage, through kvikio, for what the GPU decodes or encodes."""

    takes_device_bytes = True

    def snapshot(self) -> AbstractContextManager[Reader]:
        return _DirectReader(self._root)

    def fetch(self, requests: Requests, buffer: Bytes, threads: int = 1) -> Answers:
        return _DirectReader(self._root).fetch(requests, buffer, threads)

    def writing(self, durable: bool = True) -> AbstractContextManager[Writer]:
        return _DirectWriter(self._root, durable)


class _DirectReader(LocalReader):
    def fetch(self, requests: Requests, buffer: Bytes | DeviceBytes, threads: int = 1) -> Answers:
        if not isinstance(buffer, DeviceBytes):
            return super().fetch(requests, buffer, threads)
        keys = requests.keys
        check_keys(keys)
        filling, each = Filling(requests, cast(Bytes, buffer)), -(-threads // max(len(keys), 1))
        parallel_map(lambda index: self._fetch_key(keys[index], index, filling, each), range(len(keys)), threads)
        return filling.answers()

    def _copy(self, descriptor: int, copies: Sequence[tuple[int, Any]], threads: int) -> None:
        if isinstance(copies[0][1], DeviceBytes):
            read_ranges(descriptor, copies, threads)
        else:
            super()._copy(descriptor, cast(Sequence[Copy], copies), threads)


class _DirectWriter(LocalWriter):
    def write_at(self, descriptor: int, parts: Parts, position: int) -> int:
        for on_device, run in groupby(parts, lambda part: isinstance(part, DeviceBytes)):
            if not on_device:
                position = super().write_at(descriptor, list(run), position)
                continue
            for part in run:
                write_range(descriptor, position, cast(DeviceBytes, part))
                position += len(part)
        return position
