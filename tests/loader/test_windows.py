import numpy as np
import pytest

import zarr_gpu as zg
from tests.loader.support import joined, numbered, stored


@pytest.mark.parametrize("edge", ["drop", "pad"])
@pytest.mark.parametrize("indices", [None, range(3, 17), [19, 9, 0, 12, 11]])
def test_windows_stay_within_their_episodes(device, edge, indices):
    wind, heat, action = numbered(20, 2, 3), numbered(20, 4, dtype="float32"), numbered(20)
    arrays = {
        "wind": [stored(wind[:15], (1, 2, 3), device), stored(wind[15:], (4, 1, 3), device)],
        "heat": zg.Cast(stored(heat, (7, 3), device), scale=[1, 2, 3, 4]),
        "action": action,
        "time": action,
    }
    offsets, edges = {"wind": [-2, 0, -1], "heat": 1, "action": range(2)}, [0, 6, 8, 15, 20]
    sampler = zg.Windows(arrays, offsets, boundaries=[8, 6, 20], edge=edge, indices=indices, positions=True)
    found, expected = joined(zg.Loader(sampler, 9, shuffle=False)), []
    for time in range(20) if indices is None else indices:
        first, last = max(e for e in edges if e <= time), min(e for e in edges if e > time) - 1
        if edge == "pad" or first + 2 <= time < last:
            expected.append((time, first, last))
    assert found["time"].tolist() == [time for time, _, _ in expected]
    assert (found["source"] * 15 + found["position"]).tolist() == found["time"].tolist()
    for place, (time, first, last) in enumerate(expected):
        for name, values in (("wind", wind), ("heat", heat * [1, 2, 3, 4]), ("action", action)):
            wanted = time + np.array(offsets[name])
            assert found[name][place].tolist() == values[np.clip(wanted, first, last)].tolist()
            if edge == "pad":
                assert found[f"{name}_padded"][place].tolist() == ((wanted < first) | (wanted > last)).tolist()


def test_many_variables_on_different_grids_decode_in_one_wave(device, machine):
    values = numbered(8, 4, 4)
    arrays = {f"v{number}": stored(values + number, (number + 1, 4, 2), device) for number in range(6)}
    (batch,) = zg.Loader(zg.Windows(arrays, [0, 1]), 7, shuffle=False)
    together = dict(machine.launches)
    assert joined([batch])["v5"][:, 1].tolist() == (values[1:] + 5).tolist()
    machine.reset_counters()
    arrays["v0"][...]
    assert together.keys() == machine.launches.keys()
    assert all(together[name] == count for name, count in machine.launches.items() if "gather" not in name)


@pytest.mark.parametrize(
    ("offsets", "options", "message"),
    [
        ({"y": [0]}, {}, "offsets names 'y'"),
        ([], {}, "offsets of 'x'"),
        ([0, 6], {}, "no window from 0 to 6"),
        ([0, 3], {"boundaries": [3]}, "no window"),
        (0, {"boundaries": [7]}, "from 0 to 6"),
        (0, {"boundaries": [0, 0, 0, 1, 1, 1]}, "np.diff"),
        (0, {"boundaries": [True, False] * 3}, "np.flatnonzero"),
        (0, {"edge": "wrap"}, "edge must be"),
    ],
)
def test_bad_windows_are_refused_at_once(offsets, options, message):
    with pytest.raises(ValueError, match=message):
        zg.Windows({"x": numbered(6)}, offsets, **options)
