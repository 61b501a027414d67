import os
import socket
import ssl
from types import SimpleNamespace

import pytest
import trustme

from zarr_gpu.stores.remote import logins, tasks

_VARIABLES = ("AWS_", "BOTO_", "GOOGLE_", "GCE_", "GCSFS_", "CLOUDSDK_", "AZURE_", "HF_", "STORAGE_EMULATOR", "NETRC")


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home folder, in a process that has no credentials and can reach nothing but 127.0.0.1."""
    for name in list(os.environ):
        if name.startswith(_VARIABLES) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    (folder := tmp_path / "home").mkdir()
    settings = {"HOME": folder, "BOTO_CONFIG": folder / "none", "AWS_EC2_METADATA_DISABLED": "true"}
    for name, value in (settings | {"NO_GCE_CHECK": "true"}).items():
        monkeypatch.setenv(name, str(value))
    shared, strays, look_up = {}, [], socket.getaddrinfo
    monkeypatch.setattr(logins, "_shared", lambda: shared)
    monkeypatch.setattr(tasks, "_FIRST_PAUSE_SECONDS", 0.001)

    def look_up_loopback(host, *arguments, **keywords):
        if host != "127.0.0.1":
            strays.append(host)
            raise socket.gaierror(f"the tests do not reach {host}")
        return look_up(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", look_up_loopback)
    yield folder
    assert strays == []


@pytest.fixture
def authority(tmp_path):
    """The TLS context of a server at 127.0.0.1, and the path of the certificate that vouches for it."""
    issuer, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    issuer.issue_cert("127.0.0.1").configure_cert(context)
    issuer.cert_pem.write_to_path(tmp_path / "ca.pem")
    return SimpleNamespace(context=context, path=tmp_path / "ca.pem")
