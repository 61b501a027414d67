import json
import subprocess
import sys

import pytest

from tests.metadata.documents import V2, V3, named, regular
from zarr_gpu import limits

# Opens each store with little more address space than the import took.
CAPPED = """
import json, pathlib, resource, sys
import zarr_gpu

used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (128 << 20),) * 2)
answers = {}
for folder in pathlib.Path(sys.argv[1]).iterdir():
    try:
        answers[folder.name] = repr(zarr_gpu.open_array(folder))
    except Exception as error:
        answers[folder.name] = f"{type(error).__name__}: {error}"
print(json.dumps(answers))
"""
SHARDED = named("sharding_indexed", chunk_shape=[1], codecs=V3["codecs"], index_codecs=V3["codecs"])
PAST_A_LIMIT = {
    "rank": V3 | {"shape": [1] * (limits.MAX_RANK + 1)},
    "chunk bytes": V3 | {"chunk_grid": regular(limits.MAX_CHUNK_BYTES)},
    "chunk bytes past 64 bits": V3 | {"shape": [1] * 3, "chunk_grid": regular(*[2**40] * 3)},
    "shard entries": V3 | {"chunk_grid": regular(limits.MAX_SHARD_ENTRIES + 1), "codecs": [SHARDED]},
    "item bytes": V3 | {"data_type": "r80000000000", "fill_value": None},
    "string bytes": V2 | {"dtype": "|S2000000000", "fill_value": "YQ=="},
    "field shape": V2 | {"dtype": [["a", "<f8", [2**30, 2**30]]]},
    "nesting": V3
    | {"attributes": {"a": json.loads("[" * limits.MAX_METADATA_DEPTH + "]" * limits.MAX_METADATA_DEPTH)}},
}


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    root = tmp_path_factory.mktemp("limits")
    for name in (*PAST_A_LIMIT, "endless nesting", "size"):
        (root / name).mkdir()
    for name, document in PAST_A_LIMIT.items():
        (root / name / ("zarr.json" if document["zarr_format"] == 3 else ".zarray")).write_text(json.dumps(document))
    (root / "endless nesting/zarr.json").write_text("[" * 10**6)
    with (root / "size/zarr.json").open("wb") as file:
        file.truncate(limits.MAX_METADATA_BYTES + 1)
    done = subprocess.run([sys.executable, "-c", CAPPED, root], capture_output=True, text=True, check=True, timeout=120)
    return json.loads(done.stdout)


@pytest.mark.parametrize("case", [*PAST_A_LIMIT, "endless nesting", "size"])
def test_metadata_past_a_limit_is_refused_under_a_memory_cap(answers, case):
    kind, _, message = answers[case].partition(": ")
    assert kind == "MetadataError"
    assert "limit" in message.rpartition(case)[2]
