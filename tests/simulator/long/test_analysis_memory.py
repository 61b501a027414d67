import pytest

from tests.imaging.test_memory import ANALYSES, assert_within_device_budget


@pytest.mark.parametrize("job", ANALYSES)
def test_device_memory_does_not_grow(tmp_path, machine, monkeypatch, job):
    assert_within_device_budget(ANALYSES[job], tmp_path, machine, monkeypatch)
