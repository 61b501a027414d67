"""Seeded random index keys."""


def random_slice(rng, size):
    def bound():
        return None if rng.random() < 0.35 else int(rng.integers(-size - 2, size + 3))

    return slice(bound(), bound(), [None, None, None, 1, 2, 3, 7, -1, -2, -5][rng.integers(10)])


def _integers(rng, size, shape):
    table = rng.integers(-size, size, shape)
    kind = rng.integers(4)
    if kind == 0:
        return (table % size).astype(rng.choice(["uint16", "uint64"]))
    return table.tolist() if kind == 1 and table.size else table


def _finish(rng, terms):
    """Adds new axes, and now and then leaves axes to an ellipsis."""
    if rng.random() < 0.3:
        first = int(rng.integers(len(terms) + 1))
        terms[first : first + int(rng.integers(3))] = [...]
    elif rng.random() < 0.2:
        del terms[int(rng.integers(len(terms) + 1)) :]
    while rng.random() < 0.15:
        terms.insert(int(rng.integers(len(terms) + 1)), None)
    return tuple(terms)


def basic_key(rng, shape):
    terms = [int(rng.integers(-n, n)) if n and rng.random() < 0.25 else random_slice(rng, n) for n in shape]
    return _finish(rng, terms)


def numpy_key(rng, shape):
    """Any key that NumPy takes for `shape`: index arrays that broadcast, a mask, integers, slices."""
    points_shape = tuple(rng.integers(1, 5, rng.integers(1, 4)).tolist())
    terms, axis, masked = [], 0, rng.random() < 0.35
    if masked:
        points_shape = (*points_shape[:-1], 1)
    while axis < len(shape):
        size, kind, taken = shape[axis], rng.random(), 1
        if masked and kind < 0.5:
            taken, masked = int(rng.integers(1, len(shape) - axis + 1)), False
            terms.append(rng.random(shape[axis : axis + taken]) < rng.choice([0.1, 0.6]))
        elif size and kind < 0.5:
            own = [n if rng.random() < 0.7 else 1 for n in points_shape[rng.integers(len(points_shape)) :]]
            terms.append(_integers(rng, size, own))
        elif size and kind < 0.65:
            terms.append(int(rng.integers(-size, size)))
        else:
            terms.append(random_slice(rng, size))
        axis += taken
    if rng.random() < 0.05:
        terms.insert(int(rng.integers(len(terms) + 1)), True)
    return _finish(rng, terms)


def outer_key(rng, shape):
    """One integer, slice, index list or mask for each axis."""

    def term(size):
        kind = rng.random() if size else 1
        if kind < 0.4:
            return _integers(rng, size, int(rng.integers(1, 8)))
        if kind < 0.55:
            return rng.random(size) < 0.5
        return int(rng.integers(-size, size)) if kind < 0.7 else random_slice(rng, size)

    return tuple(term(size) for size in shape)


def outer_oracle(values, key):
    """What `outer_key`'s key selects, by NumPy, one axis at a time."""
    for axis in reversed(range(len(key))):
        values = values[(slice(None),) * axis + (key[axis],)]
    return values
