import json
from pathlib import Path

import numpy as np

import zarr_gpu as zg


def sample(shape, dtype="uint16"):
    """No value is the fill value, so every chunk is stored."""
    return np.random.default_rng(0).integers(1, 100, shape).astype(dtype)


def write(store, values, **layout):
    return zg.create_array(store, data=values, durable=False, **layout)


def flip(file, position):
    data = bytearray(Path(file).read_bytes())
    data[position] ^= 0x55
    Path(file).write_bytes(data)


def edit_document(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
