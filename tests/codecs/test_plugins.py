"""The example plugin of the docs, installed as a package would install it."""

import re
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import zarr_gpu
from tests.codecs.support import LITTLE, codec, sample, save_document, v3_chain, v3_document
from zarr_gpu.codecs import Codec, register_codec, registry
from zarr_gpu.errors import UnsupportedError

PAGE = (Path(__file__).parents[2] / "docs/codecs.md").read_text()


def first_block(language):
    return re.search(f"```{language}\n(.*?)```", PAGE.partition("## Writing a plugin")[2], re.DOTALL)[1]


@pytest.fixture
def site(tmp_path, monkeypatch):
    folder = tmp_path / "site"
    (info := folder / "xor_codec-1.0.dist-info").mkdir(parents=True)
    (folder / "xor_codec.py").write_text(first_block("python"))
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: xor-codec\nVersion: 1.0\n")
    ((group, entries),) = tomllib.loads(first_block("toml"))["project"]["entry-points"].items()
    lines = [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(registry, "_registered", {})
    registry._entry_points.cache_clear()
    yield folder
    registry._entry_points.cache_clear()
    sys.modules.pop("xor_codec", None)


@pytest.mark.usefixtures("site")
def test_an_entry_point_adds_a_codec_to_both_routes(tmp_path, device, monkeypatch):
    values = sample((6, 40), "<u2")
    document = v3_document([LITTLE, codec("example.xor", key=90)], "uint16", values.shape, (2, 40))
    array = zarr_gpu.open_array(save_document(tmp_path / "array", document), mode="r+", device=device)
    array[...] = values
    assert_array_equal(np.fromfile(tmp_path / "array/c/1/0", np.uint8) ^ 90, values[2:4].ravel().view(np.uint8))
    if device != "cpu":
        monkeypatch.setattr("xor_codec.Xor.decode", None)
    assert array[...].tolist() == values.tolist()


def test_a_broken_plugin_is_named(site):
    (site / "xor_codec.py").write_text("import a_package_that_is_missing")
    with pytest.raises(UnsupportedError, match=r"xor_codec:Xor failed to load.*a_package_that_is_missing"):
        v3_chain([LITTLE, codec("example.xor", key=1)], "uint16", [4])


@pytest.mark.usefixtures("site")
def test_a_plugin_cannot_pass_for_a_built_in_codec():
    from xor_codec import Xor

    with pytest.raises(ValueError, match="built in"):
        register_codec("zstd", Xor)
    with pytest.raises(TypeError, match=Codec.__name__):
        register_codec("mine", object)
    register_codec("lz4", Xor)
    assert v3_chain([LITTLE, codec("lz4", key=1)], "uint16", [4]).stages[0].name != "lz4"
