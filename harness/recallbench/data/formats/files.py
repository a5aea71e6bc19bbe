"""From what the user typed to batches of rows: shards and globs, then the reader that the file's name calls for."""

import glob
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa

from recallbench.base.errors import BadInput
from recallbench.data.audit import Audit
from recallbench.data.batches import Batch, Gathered, Place, mapping_flags
from recallbench.data.formats import binary, trec, words
from recallbench.data.formats.containers import CONTAINER_SUFFIXES, read_array
from recallbench.data.formats.delimited import find_header, read_delimited
from recallbench.data.formats.json_lines import read_json_lines
from recallbench.data.formats.names import Naming, Table
from recallbench.data.formats.parquet import read_parquet
from recallbench.data.formats.shards import joined_shards
from recallbench.data.formats.text import COMPRESSED, grouped, numbered_lines, suffix_of
from recallbench.data.manifest import SourceFile

Paths = str | Path | Sequence[str | Path]

_JSON = (".jsonl", ".ndjson", ".json")
_PARQUET = (".parquet", ".pq", ".parq")
_DELIMITED = (".csv", ".tsv")
_MAPPED = (*CONTAINER_SUFFIXES, *_PARQUET, *binary.VECS_TYPES, *binary.BIN_TYPES, ".ibin", ".gt", ".spmat")
_UNREAD = {
    (".pkl", ".pickle", ".pt", ".pth", ".joblib"): "is a pickle, which could run code. Save it as .npy or Parquet",
    (".xlsx", ".xls", ".ods"): "is a spreadsheet. Save it as CSV or Parquet",
    (".arrow", ".feather"): "is in Arrow's own format. Save it as Parquet",
    (".xz", ".7z", ".zip", ".tar", ".tgz"): "is an archive. Unpack it first",
    (".yaml", ".yml"): "is not vectors or judgments",
}


@dataclass(frozen=True)
class File:
    path: Path
    array: str | None = None

    @property
    def suffix(self) -> str:
        # big-ann names a prefix of a corpus like base.1B.u8bin.crop_nr_10000000.
        return suffix_of(Path(self.path.name.partition(".crop_nr_")[0]))


def find_files(paths: Paths) -> list[File]:
    """Each is a file, `FILE:ARRAY`, a glob or a folder of shards. Shards come in natural order: 2 before 10."""
    return [file for path in ([paths] if isinstance(paths, str | Path) else paths) for file in _find(Path(path))]


def _find(path: Path) -> list[File]:
    path = path.expanduser()
    if path.is_file():
        return [File(path)]
    whole, _, array = str(path).rpartition(":")
    if whole.lower().endswith(CONTAINER_SUFFIXES):
        return [File(file.path, array) for file in _find(Path(whole))]
    found = path.iterdir() if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    # Spark and Hadoop leave _SUCCESS and .crc files beside their shards.
    found = (shard for shard in found if not shard.name.startswith((".", "_")))
    files = [File(shard) for shard in sorted(found, key=_natural_order)]
    if not files:
        raise BadInput(f"{path} holds no files." if path.is_dir() else f"There is no file {path}.")
    if len({file.suffix for file in files}) > 1 or not all(file.path.is_file() for file in files):
        raise BadInput(f"{path} has files of several kinds, or folders. Choose shards by a glob such as '*.parquet'.")
    return files


def _natural_order(path: Path) -> list[int | str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", str(path)))]


class Reader:
    """Reads files for one import, and remembers which."""

    def __init__(self, naming: Naming, audit: Audit) -> None:
        self.naming, self.audit = naming, audit
        self.sources: dict[Path, SourceFile] = {}
        self.read_words = False

    def rows(self, table: Table, files: Iterable[File], *, ids: bool = False) -> Iterator[Batch]:
        """The files' rows under standard column names. With `ids`, a plain list is read as the `id` column."""
        named = partial(self.naming.apply, table)
        return joined_shards((map(named, self._read(table, file, ids)) for file in self.noted(files)), self.audit)

    def noted(self, files: Iterable[File]) -> list[File]:
        files = list(files)
        for file in files:
            # Only the name is kept: a folder's name can be private, and means nothing on another machine.
            self.sources[file.path] = SourceFile(name=file.path.name, bytes=file.path.stat().st_size)
        return files

    def _read(self, table: Table, file: File, ids: bool) -> Iterator[Batch]:
        path, suffix = file.path, file.suffix
        _require_readable(file)
        if suffix in CONTAINER_SUFFIXES:
            return read_array(path, file.array, ids)
        if suffix in _PARQUET:
            return read_parquet(path)
        if suffix in _JSON:
            return read_json_lines(path)
        if suffix in binary.VECS_TYPES:
            return binary.read_vecs(path, binary.VECS_TYPES[suffix])
        if suffix in binary.BIN_TYPES:
            return binary.read_bin(path, binary.BIN_TYPES[suffix])
        if suffix == ".spmat":
            raise BadInput(
                f"{path} is a sparse matrix, which is read only as tags: give --corpus-tags or --query-tags."
            )
        if suffix == ".bin":
            self.read_words |= table == "corpus"
            return words.read_word_binary(path, self.audit)
        return self._read_text(table, file, ids)

    def _read_text(self, table: Table, file: File, ids: bool) -> Iterator[Batch]:
        path, named_a_table = file.path, file.suffix in _DELIMITED
        header = find_header(path, partial(self.naming.is_known, table), comments=not (named_a_table or ids))
        # A list of ids may hold the word "text" or "id", so only its first line can be a header.
        if header and (not ids or header.line == 1 or (named_a_table and len(header.names) > 1)):
            return read_delimited(path, header)
        if ids:
            return _read_id_lines(file)
        if table in ("judgments", "results"):
            top = next(numbered_lines(path), (0, ""))[1]
            if named_a_table and len(top.split()) < 4 and not top.startswith("#"):
                flags = mapping_flags("query_id", "doc_id", "grade" if table == "judgments" else "rank")
                raise BadInput(
                    f"{path} starts with {top[:80]!r}, which names no known column. Add a header, or give {flags}."
                )
            return trec.read_qrels(path) if table == "judgments" else trec.read_run(path)
        if table == "trace":
            raise BadInput(f"{path} needs a header that names the columns time and query_id.")
        if named_a_table:
            raise BadInput(
                f"{path} has no header with id and vector. Add one, or name its columns, as in "
                "--column id=sku --column vector=embedding_text, or --column 'vector=dim_*' for one a dimension."
            )
        self.read_words |= table == "corpus"
        return words.read_word_text(path, self.audit)


def read_whole(table: Table, paths: Paths, columns: Mapping[str, str] | None) -> Gathered:
    """A table that is read by itself, outside an import."""
    reader, files = Reader(Naming(columns), Audit()), find_files(paths)
    rows = Gathered(reader.rows(table, files))
    if not len(rows):
        raise BadInput(f"{files[0].path} has no rows.")
    reader.naming.require_all_used()
    return rows


def _require_readable(file: File) -> None:
    for suffixes, problem in _UNREAD.items():
        if file.suffix in suffixes:
            raise BadInput(f"{file.path} {problem}.")
    if file.suffix in _MAPPED and file.path.suffix.lower() in COMPRESSED:
        raise BadInput(f"{file.path} is compressed, and {file.suffix} files are read in place. Unpack it first.")
    if not file.path.stat().st_size:
        raise BadInput(f"{file.path} is empty.")
    with file.path.open("rb") as start:
        if start.read(32).startswith(b"version https://git-lfs"):
            raise BadInput(f"{file.path} is a Git LFS pointer, not the data. Fetch it with `git lfs pull`.")


def _read_id_lines(file: File) -> Iterator[Batch]:
    for numbers, ids in grouped((number, len(line), line) for number, line in numbered_lines(file.path)):
        place = Place(str(file.path), numbers, "line")
        if file.suffix in _DELIMITED:
            for row, text in enumerate(ids):
                if any(mark in text for mark in ',;\t"'):
                    raise place.error(row, f"{text[:60]!r} is not one bare id. Add a header that names the id column.")
        yield Batch(pa.table({"id": ids}), place)
