"""One trial's part of the request log: Parquet pieces written as it goes, then a report that seals them."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from recallbench.base.checked_json import read_checked, write_checked
from recallbench.base.errors import BadInput
from recallbench.base.files import staged_file
from recallbench.data.hashing import file_hash
from recallbench.loadgen import TrialReport

_SEAL = "trial.json"
_BATCH_ROWS = 65_536


def with_query_rows(piece: pa.Table, query_rows: NDArray[np.int32]) -> pa.Table:
    """The generator logs `query` as a position among its requests. All that follows wants the query list's row."""
    position = piece.schema.get_field_index("query")
    return piece.set_column(position, piece.field(position), pa.array(query_rows[np.asarray(piece["query"])]))


class _Seal(BaseModel):
    report: TrialReport
    piece_sha256: dict[str, str]


class Trial:
    """A trial as stored. Its folder is absent if it never started."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def report(self) -> TrialReport | None:
        """None if the trial never started, or its command was killed."""
        return self._seal.report if self._seal else None

    def batches(self, columns: Sequence[str] | None = None, rows: int = _BATCH_ROWS) -> Iterator[pa.RecordBatch]:
        """The log, at most `rows` at a time. `query` is the row in the run's query list, or -1 in a warm-up."""
        for piece in self._pieces():
            try:
                # Scoring reads ahead on a thread of its own, so Arrow's threads would only add CPU time.
                with pq.ParquetFile(piece, pre_buffer=False) as file:
                    yield from file.iter_batches(rows, columns=columns, use_threads=False)
            except (pa.ArrowException, OSError) as error:
                raise BadInput(f"The log piece {piece} is damaged: {error}") from error

    def verify(self) -> None:
        """Refuse a log that is not the one that the trial wrote."""
        if self._seal is None:
            return
        found = {piece.name: file_hash(piece) for piece in self._pieces()}
        for name, _ in sorted(found.items() ^ self._seal.piece_sha256.items()):
            state = "is missing" if name not in found else "is not as the run wrote it"
            raise BadInput(f"The log piece {self.path / name} {state}.")

    def fingerprint(self) -> str:
        """Of the report and the log. `verify` holds a sealed log to it."""
        return self._seal.model_dump_json() if self._seal else " ".join(map(file_hash, self._pieces()))

    def _pieces(self) -> list[Path]:
        return sorted(self.path.glob("[0-9]*.parquet"))

    @cached_property
    def _seal(self) -> _Seal | None:
        path = self.path / _SEAL
        try:
            return _Seal.model_validate(read_checked(path)) if path.exists() else None
        except ValidationError as error:
            raise BadInput(f"{path} is damaged: {error.errors()[0]['msg']}.") from error


class TrialWriter:
    def __init__(self, path: Path) -> None:
        path.mkdir(parents=True)
        self._path = path
        self._piece_sha256: dict[str, str] = {}

    def add(self, piece: pa.Table) -> None:
        name = f"{len(self._piece_sha256):08}.parquet"
        encoded = pa.BufferOutputStream()
        # This runs beside the load, so it spends no CPU on dictionaries or statistics.
        pq.write_table(piece, encoded, compression="snappy", use_dictionary=False, write_statistics=False)
        content = encoded.getvalue()
        with staged_file(self._path / name) as scratch:
            scratch.write_bytes(content)
        self._piece_sha256[name] = hashlib.sha256(content).hexdigest()

    def seal(self, report: TrialReport) -> None:
        write_checked(self._path / _SEAL, _Seal(report=report, piece_sha256=self._piece_sha256).model_dump(mode="json"))
