import re

from benchmarks import decoders


def test_the_decoder_table_has_a_checked_row_for_each_chunk_size(gpu, monkeypatch):
    monkeypatch.setattr(decoders, "REPEATS", 1)
    lines = decoders.measure([2048, 8192], 16384, 4096).splitlines()
    assert [line.split(" | ")[0] for line in lines[-2:]] == ["| 2 KiB", "| 8 KiB"]
    assert all(len(re.findall(r"[\d.]+ / [\d.]+", line)) == 4 for line in lines[-2:])
