import base64
import json
import os
import pty
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import pytest

import zarr_gpu as zg
from tests.cli.helpers import flip, sample, write
from tests.stores.http_server import serve
from zarr_gpu.cli import output
from zarr_gpu.cli.arguments import storage_options
from zarr_gpu.cli.commands import verify

# What each command takes after its store.
COMMANDS = {
    "info": ["--crop", "1,1"],
    "verify": [],
    "preview": ["p.png"],
    "bench": ["--seconds", "1e-9"],
    "copy": ["b"],
}
each_command = pytest.mark.parametrize("command", COMMANDS)


@each_command
def test_a_missing_store_is_one_line_or_one_json_object(cli, command):
    result = cli(command, "nothing", *COMMANDS[command])
    assert (result.status, result.out, len(result.err.splitlines())) == (1, "", 1)
    result = cli(command, "nothing", *COMMANDS[command], "--json")
    assert (result.status, result.json["error"]["type"], result.err) == (1, "NodeNotFoundError", "")
    assert os.listdir() == []


def test_a_hierarchy_one_folder_down_is_pointed_out(cli):
    write("folder/a", sample(2))
    assert "--path=a" in cli("info", "folder").err


def test_a_wrong_command_line_is_json_too(cli):
    result = cli("info", "a", "--crop", "0", "--json")
    assert (result.status, result.json["error"]["type"]) == (2, "UsageError")


def test_ctrl_c_leaves_one_json_object(cli, monkeypatch):
    def interrupt(array):
        raise KeyboardInterrupt

    zg.create_group("g")["a"] = sample(2)
    Path("g/zarr.json").write_text("{")
    monkeypatch.setattr(verify, "verify", interrupt)
    result = cli("verify", "g", "--json")
    assert (result.status, result.json["error"]["type"]) == (130, "KeyboardInterrupt")


def test_nan_in_attributes_is_strict_json(cli):
    zg.create_group("g", attributes={"range": [float("nan"), float("-inf")]})
    assert cli("info", "g", "--json").json["nodes"][0]["attributes"] == {"range": ["NaN", "-Infinity"]}


@each_command
@pytest.mark.parametrize("damaged", [False, True])
def test_stored_text_cannot_steer_a_terminal(cli, command, damaged):
    text = "a\x1b]0;title\x07\x9b\r\u202e"
    root = zg.create_group("g", attributes={text: text})
    root.create_array(text, data=sample((4, 4)), dimension_names=[text, None], attributes={"x": text})
    if damaged:
        flip(f"g/{text}/c/0/0", 5)
    result = cli(command, "g", *COMMANDS[command])
    assert (result.out + result.err).replace("\n", "").isprintable()


@each_command
@pytest.mark.parametrize("path", ["a", "missing"])
@pytest.mark.parametrize("form", [[], ["--json"]])
def test_credentials_reach_the_server_and_not_the_output(cli, tmp_path, command, path, form):
    write("a", sample((4, 4)), compressors="gzip")
    with serve(tmp_path) as server:
        url = server.url.replace("://", "://me:hunter2@") + f"/{path}?sig=hunter3"
        result = cli(command, url, *COMMANDS[command], "-O", 'headers={"X-Key": "hunter4"}', *form)
    assert result.status == (path == "missing")
    assert "hunter" not in result.out + result.err
    headers = server.requests[-1].headers
    assert (headers["X-Key"], headers["Authorization"]) == (
        "hunter4",
        f"Basic {base64.b64encode(b'me:hunter2').decode()}",
    )


@pytest.mark.parametrize(
    "words",
    [
        ["-O", "hunter2"],
        ["-O", 'headers={"X-Key": "hunter2"'],
        ["-O", "headers=hunter2"],
        ["-O", "auth=true"],
        ["-O", 'timeout="soon"'],
        ["-O", "@absent.json"],
        ["--storage-opton", "secret=hunter2"],
        ["--storage-opton=secret=hunter2"],
        ["secret=hunter2"],
    ],
)
def test_a_wrong_storage_option_is_not_repeated(cli, tmp_path, words):
    with serve(tmp_path) as server:
        result = cli("info", server.url, *words)
    assert result.status in (1, 2)
    assert "hunter2" not in result.out + result.err
    assert not server.requests


def test_storage_options_have_their_types(tmp_path):
    (file := tmp_path / "options.json").write_text(json.dumps({"key": "k"}))
    texts = ["anon=false", "timeout=2.5", "secret=1234", "token=a=b", 'password="true"', f"@{file}"]
    assert [value for text in texts for value in storage_options(text).values()] == [
        False,
        2.5,
        "1234",
        "a=b",
        "true",
        "k",
    ]


def run_process(*words, **options):
    return subprocess.run([sys.executable, "-m", "zarr_gpu.cli", *map(str, words)], timeout=600, **options)


def test_a_bar_is_drawn_only_on_a_terminal_and_on_stderr(cli, monkeypatch):
    write("a", sample((64, 64)), chunks=8)
    terminal, line = pty.openpty()
    termios.tcsetwinsize(line, (24, 80))
    os.set_blocking(terminal, False)
    monkeypatch.setattr(output, "_QUIET_SECONDS", 0)
    for command in ("info", "verify", "preview", "copy"):
        words = [command, "a", *COMMANDS[command], *["--overwrite"] * (command in ("preview", "copy")), "--json"]
        assert cli(*words).err == ""
        with monkeypatch.context() as patch, open(line, "w", closefd=False) as stderr:
            patch.setattr(sys, "stderr", stderr)
            assert "error" not in cli(*words).json
        drawn = b""
        with suppress(BlockingIOError):
            drawn = os.read(terminal, 1 << 16)
        assert command.encode() in drawn
    os.close(terminal)
    os.close(line)


def test_a_closed_pipe_and_a_full_disk_give_no_traceback(tmp_path):
    write(tmp_path, sample(4))
    reader, writer = os.pipe()
    os.close(reader)
    result = run_process("verify", tmp_path, "--json", stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")
    with open("/dev/full", "w") as full:
        result = run_process("info", tmp_path, stdout=full, stderr=subprocess.PIPE)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)


def test_a_terminal_without_unicode(tmp_path):
    zg.create_group(tmp_path)["größe"] = sample(4)
    result = run_process("info", tmp_path, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, result.stderr) == (0, b"")
