"""What to compare and how to judge it, all declared before anything is measured."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recallbench.base.errors import BadInput, unknown_name
from recallbench.base.limits import MAX_K
from recallbench.data import Dataset
from recallbench.settings import RunSettings, flag_name
from recallbench.stats import QUALITY_MARGIN

METHODS = ("pca", "svd", "truncate")
BYTES_PER_VALUE = {"float32": 4, "float16": 2, "int8": 1}
# The settings of `run` that are part of the protocol, and so apply with or without a backend.
PROTOCOL_SETTINGS = ("k", "split", "filter", "measure")

Source = Dataset | Path | str


@dataclass(frozen=True, kw_only=True)
class DimsSettings:
    """Each but the last is the `dims` flag of the same name."""

    dims: Sequence[int] = ()
    # Empty stands for PCA.
    method: Sequence[str] = ()
    matryoshka: Sequence[int] = ()
    storage: Sequence[str] = ("float32",)
    # Each entry is a candidate: one dataset, or one for each training seed.
    trained: Sequence[Source | Sequence[Source]] = ()
    baseline_seeds: Sequence[Source] = ()
    margin: float = QUALITY_MARGIN
    k: int = 10
    split: str = "validation"
    filter: str | None = None
    measure: Sequence[str] = ()
    data_cutoff: str | None = None
    vector_table: str | None = None
    # Fields of `RunSettings`, to take every candidate on through a backend.
    run: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        for kind, given, known in (("method", self.method, METHODS), ("storage", self.storage, BYTES_PER_VALUE)):
            if wrong := [name for name in given if name not in known]:
                raise unknown_name(kind, wrong[0], known)
        if not 0 <= self.margin < 1:
            raise BadInput(f"--margin must be at least 0 and under 1, such as 0.01, not {self.margin:g}.")
        if not 1 <= self.k <= MAX_K:
            raise BadInput(f"-k must be from 1 to {MAX_K:,}, not {self.k}.")
        if self.method and not self.dims:
            raise BadInput("--method applies only with --dims, the widths to reduce to.")
        if self.matryoshka and "truncate" not in self.method:
            raise BadInput("--matryoshka applies only with --method truncate.")
        if not self.storage or not (self.dims or self.trained or set(self.storage) - {"float32"}):
            raise BadInput("There is nothing to compare. Give --dims 64,128, --trained OTHER_DATA or --storage int8.")
        self._check_run()

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(self.method or ["pca"]))

    @property
    def run_settings(self) -> RunSettings | None:
        return (
            RunSettings(**self.run, **{name: getattr(self, name) for name in PROTOCOL_SETTINGS}) if self.run else None
        )

    def _check_run(self) -> None:
        if misplaced := [name for name in self.run if name in (*PROTOCOL_SETTINGS, "require")]:
            raise BadInput(f"`run` cannot hold {misplaced[0]!r}: the protocol and the margin are the comparison's own.")
        if self.run and "backend" not in self.run:
            raise BadInput(f"{flag_name(next(iter(self.run)))} applies only with --backend.")
        if (settings := self.run_settings) and settings.writing:
            raise BadInput("The catalogue is held fixed across candidates, so their runs cannot write to it.")
