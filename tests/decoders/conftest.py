import pytest

from zarr_gpu.cuda.budget import lease


@pytest.fixture
def work(gpu):
    with lease(gpu, 0, 0) as taken:
        yield taken.work
