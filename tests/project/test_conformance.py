"""Arrays that other implementations wrote. The corpus is kept beside the checkout, not in it."""

import runpy

import pytest

from tests.project.processes import CHECKOUT

RUNNER = CHECKOUT.parent / "shared" / "conformance" / "run.py"


@pytest.mark.skipif(not RUNNER.exists(), reason="the conformance corpus is not here")
def test_every_array_of_the_corpus_reads_right(device):
    tried, faults = runpy.run_path(str(RUNNER))["check"](device=device)
    assert tried
    assert faults == []
