"""A module per suite. Its docstring says what is timed, and its `cases(bench)` yields the rows.

A suite that does not compare zarr_gpu with the peers has a `TABLE` of its own.
"""

import importlib
from types import ModuleType

# With their headings in the summary.
COMPARISONS = {
    "reads": "Whole reads",
    "crops": "Crops",
    "indexing": "Index arrays",
    "writes": "Whole writes",
    "hierarchy": "Opening",
    "remote": "Remote reads",
    "loader": "Loader",
    "imaging": "Imaging",
    "climate": "xarray",
    "layouts": "Layouts",
    "interfaces": "Interfaces",
}


def suite_names() -> list[str]:
    return ["ceilings", *COMPARISONS, "scaling", "routes", "decoders"]


def load_suite(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")
