import pytest

from zarr_gpu.cuda import budget


@pytest.fixture
def work(gpu):
    with budget.lease(gpu, 1 << 20, 1 << 20) as lease:
        yield lease.work


@pytest.fixture
def set_budget(monkeypatch):
    """`set_memory_budget` for this test, which starts and ends with no idle workspace."""
    monkeypatch.setattr(budget, "_limit", budget._limit)
    budget.release_memory()
    yield budget.set_memory_budget
    budget.release_memory()
