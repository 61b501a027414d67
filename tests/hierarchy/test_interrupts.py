"""Ctrl-C leaves no lock behind, though a notebook keeps its traceback."""

import gc
import inspect
import itertools
import os
import sys
import threading

import pytest

import zarr_gpu as zg

ARRAY = {"shape": (8,), "chunks": (4,), "dtype": "int32", "durable": False, "device": "cpu"}
LOCKING_FILES = {"coherence.py", "locks.py", "contextlib.py"}
CHANGES = {
    "write": lambda group, array: array.__setitem__(1, 7),
    "attributes": lambda group, array: array.update_attributes({"unit": "m"}),
    "resize": lambda group, array: array.resize(7),
    "append": lambda group, array: array.append([1]),
    "overwrite": lambda group, array: group.create_array("a", overwrite=True, **ARRAY),
    "delete": lambda group, array: group.__delitem__("a"),
}


def interrupted(step, change, *arguments):
    """The error from a Ctrl-C at one of the points where Python handles signals. None if there are fewer points."""
    steps = itertools.count()

    def interrupt(frame, event, _):
        if event == "call" and frame.f_code.co_flags & inspect.CO_GENERATOR and sys.exception():
            return  # `throw` handles no signal, and in Python 3.11 an error from here would skip the `finally`
        is_step = event in ("call", "c_return") and os.path.basename(frame.f_code.co_filename) in LOCKING_FILES
        if is_step and next(steps) == step:
            raise KeyboardInterrupt

    gc.disable()
    sys.setprofile(interrupt)
    try:
        change(*arguments)
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.setprofile(None)
        gc.enable()
    return None


def change_again(group, done):
    if "a" in group:
        group["a"][1] = 3
        group["a"].attrs["unit"] = "s"
    zg.open_group(group.store, mode="w", durable=False)
    done.set()


@pytest.mark.parametrize("change", CHANGES)
def test_nothing_waits_for_an_interrupted_change(tmp_path, change):
    group = zg.open_group(tmp_path, mode="w", durable=False)
    for step in itertools.count():
        array = group.create_array("a", **ARRAY)
        array[:] = 1
        if (kept := interrupted(step, CHANGES[change], group, array)) is None:
            break
        threading.Thread(target=change_again, args=(group, done := threading.Event()), daemon=True).start()
        assert done.wait(60), f"step {step}: {kept!r}"
    assert step > 20
