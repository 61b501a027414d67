"""A few waves of the fuzzer's cases without its sanitizers, which also run on a real GPU."""

import numpy as np
import pytest

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("target", TARGETS)
def test_what_the_device_accepts_of_damaged_input_the_host_decodes_alike(work, target):
    rng = np.random.default_rng(1)
    verdicts = {verdict for _ in range(6) for verdict in TARGETS[target](work, rng)}
    assert {"decoded alike", "rejected by both"} <= verdicts
