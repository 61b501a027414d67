"""Azure Blob Storage, against Microsoft's emulator Azurite, which `make test-remote` installs."""

import base64
import os
import re
import shutil
import subprocess
import uuid

import numpy as np
import pytest

import zarr_gpu
from tests.stores.contract import Contract, Subject
from tests.stores.helpers import fetch, noise, whole
from zarr_gpu.errors import StoreError
from zarr_gpu.stores.remote import bucket
from zarr_gpu.stores.remote import client as remote_client
from zarr_gpu.stores.resolve import open_store

KEY = base64.b64encode(b"test-key").decode()


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    if not shutil.which("azurite-blob"):
        raise FileNotFoundError("`azurite-blob` is not on PATH; `make test-remote` installs it")
    command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", "0", "--disableTelemetry"]
    command += ["--inMemoryPersistence", "--silent"]
    environment = {"PATH": os.environ["PATH"], "AZURITE_ACCOUNTS": f"test:{KEY}"}
    folder = tmp_path_factory.mktemp("azurite")
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[1] for line in process.stdout if (found := re.search(r"listens on (http\S+)", line)))
            options = {"connection_string": f"AccountName=test;AccountKey={KEY};BlobEndpoint={url}/test"}
            client = open_store("az://container", storage_options=options)._client
            client._call("PUT", "", client.bucket_url(), {"restype": "container"}, b"")
            yield options
        finally:
            process.kill()


class TestAzure(Contract):
    @pytest.fixture
    def subject(self, options):
        return Subject(open_store(f"az://container/{uuid.uuid4()}", storage_options=options), orders_processes=True)


def test_large_objects_go_in_blocks(options, monkeypatch):
    monkeypatch.setattr(bucket, "PART_BYTES", 1000)
    store, data = open_store("abfs://container/blocks", storage_options=options), noise(20_500)
    with store.writing() as writer:
        upload = writer.begin("a", head_bytes=1500)
        upload.append([data[1500:]])
        upload.commit(data[:1500], guard=lambda: None)
    assert fetch(store, [whole("a")])[0] == [data]


def test_a_public_container_is_read_by_its_web_address_in_ranges(options, device, monkeypatch):
    client = open_store(url := f"az://public{device}", storage_options=options)._client
    client._call("PUT", "", client.bucket_url(), {"restype": "container"}, b"", {"x-ms-blob-public-access": "blob"})
    values = np.frombuffer(noise(8 << 20), "u1").reshape(8, -1)
    layout = {"chunks": (1, 1 << 20), "shards": values.shape, "compressors": None}
    zarr_gpu.create_array(url, data=values, storage_options=options, **layout)
    array, lengths, send = zarr_gpu.open_array(client.bucket_url(), device=device), [], remote_client.send
    monkeypatch.setattr(remote_client, "send", lambda *given: lengths.append((reply := send(*given)).length) or reply)
    assert array[3, :9].tolist() == values[3, :9].tolist()
    assert sum(lengths) < 2 << 20


def test_a_wrong_key_or_container_is_an_error(options):
    wrong = {"connection_string": options["connection_string"].replace(KEY, "AAAA")}
    for url, given, words in ("az://container", wrong, "403"), ("az://absent", options, "ContainerNotFound"):
        with pytest.raises(StoreError, match=words):
            fetch(open_store(url, storage_options=given), [whole("a")])
