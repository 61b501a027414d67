"""A zarr-python program that gets this library's engine from one setting.

python examples/zarr_python_pipeline.py
"""

import tempfile

import numpy as np
import zarr


def main():
    zarr.config.set({"codec_pipeline.path": "zarr_gpu.ZarrGpuCodecPipeline"})
    values = np.random.default_rng(0).integers(0, 1000, (64, 128, 128), np.uint16)
    with tempfile.TemporaryDirectory() as store:
        array = zarr.create_array(store, data=values, chunks=(16, 32, 32), shards=(32, 128, 128))
        crop = array[10:50, 20:100, ::2]
        print(f"read {crop.shape}; equal to what was written: {np.array_equal(crop, values[10:50, 20:100, ::2])}")


if __name__ == "__main__":
    main()
