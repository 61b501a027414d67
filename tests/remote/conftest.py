import uuid

import pytest

from tests.remote.seaweed import run_seaweed


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    with run_seaweed(tmp_path_factory.mktemp("seaweed")) as server:
        yield server


@pytest.fixture
def url(seaweed):
    return f"s3://{seaweed.bucket}/{uuid.uuid4().hex}"
