"""Seeded data that exercises different parts of a compressor."""

import numpy as np


def samples(size):
    """Named byte strings of `size` bytes."""
    rng = np.random.default_rng(0)
    wave = np.sin(np.arange(size) / 90)
    arrays = {
        "counts": rng.poisson(120 + 100 * wave).astype("u2"),
        "temperatures": (np.round((280 + 15 * wave + rng.random(size)) * 512) / 512).astype("f4"),
        "labels": (np.floor(wave * 3).astype("i8") * 2654435761 % 5000).astype("u4"),
    }
    found = {}
    for name, array in arrays.items():
        array = array[: size // array.itemsize + 1]
        found[name] = array.tobytes()
        found[f"{name} shuffled"] = array.view("u1").reshape(-1, array.itemsize).T.tobytes()
    words = [rng.integers(97, 123, length, "u1").tobytes() for length in rng.integers(2, 12, 300)]
    found["text"] = b" ".join(words[i % 300] for i in rng.zipf(1.3, size // 2))
    periods = rng.integers(1, 700, size // 300 + 9)
    found["periodic"] = b"".join(rng.bytes(n) * int(rng.integers(1, 3000 // n + 3)) for n in periods)
    found["few symbols"] = rng.geometric(0.4, size).astype("u1").tobytes()
    found["counter"] = np.arange(size // 4 + 1, dtype="u4").tobytes()
    found["zeros"], found["random"] = bytes(size), rng.bytes(size)
    page = rng.bytes(size // 4)
    found["one literal"] = page + b"".join(page[i : i + 40] + b"x" for i in rng.integers(0, len(page), size // 40))
    return {name: data[:size].ljust(size, b"\0") for name, data in found.items()}
