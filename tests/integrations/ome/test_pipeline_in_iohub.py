"""iohub sets zarr-python's pipeline itself. The manual's way of giving it ours."""

import numpy as np
import zarr
from iohub import open_ome_zarr
from iohub.core.config import ZarrConfig


def test_iohub_takes_the_pipeline_from_its_own_configuration(tmp_path):
    values = np.arange(32, dtype="u2").reshape(1, 1, 2, 4, 4)
    config = ZarrConfig(codec_pipeline="zarr_gpu.ZarrGpuCodecPipeline")
    with (
        zarr.config.set({"codec_pipeline.path": zarr.config.get("codec_pipeline.path")}),  # restored afterwards
        open_ome_zarr(tmp_path / "a", "fov", "w", channel_names=["c"], implementation_config=config) as image,
    ):
        image.create_image("0", values)
        assert zarr.config.get("codec_pipeline.path") == "zarr_gpu.ZarrGpuCodecPipeline"
        np.testing.assert_array_equal(image["0"][:], values)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "a/0")[:], values)
