"""Start-up time that libraries would waste."""

import importlib
import os
import sys

# The threads of NumPy's OpenBLAS spin for 2**this cycles before they sleep. At its own 28, importing NumPy takes a
# tenth of a second from every other core.
RESTFUL_BLAS = {"OPENBLAS_THREAD_TIMEOUT": "20"}


def import_numpy_at_rest() -> None:
    """The setting is read once, at import. It is not left for a child, which may be a backend that is measured."""
    added = {name: value for name, value in RESTFUL_BLAS.items() if name not in os.environ}
    os.environ.update(added)
    try:
        importlib.import_module("numpy")
    finally:
        for name in added:
            del os.environ[name]


def keep_out_pandas() -> None:
    """pyarrow imports pandas, if it is installed, only to see whether an array is one of its own."""
    sys.meta_path.insert(0, _NoPandas())


class _NoPandas:
    def find_spec(self, name: str, *_: object) -> None:
        # Compiled code would take a None in `sys.modules` for the module.
        if name == "pandas":
            raise ModuleNotFoundError(name=name)
