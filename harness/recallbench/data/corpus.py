"""The corpus on its way in: vectors go straight to disk, then ids, versions and chunks are settled."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recallbench.base.errors import BadInput
from recallbench.base.progress import Advance
from recallbench.data.audit import Audit
from recallbench.data.batches import MAX_COLUMNS, Batch, Gathered, first
from recallbench.data.columns import attribute_column, number_column, time_column
from recallbench.data.documents import Documents
from recallbench.data.formats.names import with_dimensions_joined
from recallbench.data.ids import id_column, id_like, text_ids
from recallbench.data.manifest import VECTORS
from recallbench.data.ranking import Ranking, is_ascending, rank
from recallbench.data.scratch import Scratch, steps
from recallbench.data.vector_file import VectorFile, VectorWriter, keep_rows, vector_writer
from recallbench.data.vectors import read_matrix

ID_COLUMNS = ("id", "doc_id", "version")


@dataclass(frozen=True, eq=False)
class Corpus:
    table: pa.Table
    stored: VectorFile

    @property
    def scratch(self) -> Scratch:
        return self.stored.scratch

    @property
    def document_ids(self) -> pa.ChunkedArray:
        """By row."""
        return self.table["doc_id" if "doc_id" in self.table.column_names else "id"]

    @cached_property
    def in_id_order(self) -> bool:
        """Whether each row is its own document, at its ordinal."""
        return is_ascending(self.document_ids)

    @property
    def max_chunks(self) -> int:
        return 1 if self.in_id_order else self.documents.max_chunks

    @cached_property
    def ranking(self) -> Ranking:
        """Of documents."""
        return rank(self.document_ids, self.scratch)

    @cached_property
    def documents(self) -> Documents:
        ids, of_row, versioned = self.ranking.ids, self.ranking.of_row, "version" in self.table.column_names
        versions = np.broadcast_to(np.int64(1), len(ids))
        if versioned:
            versions = self.scratch.zeros(len(ids))
            for rows in steps(len(of_row)):
                versions[of_row[rows]] = self.table["version"][rows].to_numpy()
        return Documents(ids, of_row, self.ranking.most_rows(self.scratch), versions, versioned)

    def keep(self, rows: NDArray[np.bool_]) -> "Corpus":
        def kept() -> Iterator[pa.Table]:
            start = 0
            for part in self.table.to_batches():
                yield pa.table(part.filter(rows[start : start + len(part)]))
                start += len(part)

        stored = keep_rows(self.stored, rows, self.scratch.folder / VECTORS)
        return Corpus(pa.concat_tables(self.scratch.tables(kept())), stored)


def read_corpus(
    batches: Iterable[Batch], scratch: Scratch, audit: Audit, advance: Advance
) -> tuple[Corpus, pa.ChunkedArray]:
    """The current rows, and the document of every row as the source numbered them."""
    with vector_writer(scratch.folder / VECTORS) as writer:
        rows = Gathered.out_of_memory(store_vectors(batches, writer, "corpus", audit, advance), scratch)
        if not len(rows):
            raise BadInput("The corpus has no rows.")
        stored = writer.finish()
    with ThreadPoolExecutor(1) as sorter:
        # The audit needs these next, and settling ids leaves a core idle.
        sorter.submit(lambda: stored.sorted_tags)
        return _current(Corpus(_settle_columns(rows, audit), stored), rows, audit)


def _current(corpus: Corpus, rows: Gathered, audit: Audit) -> tuple[Corpus, pa.ChunkedArray]:
    ids, source_ids = corpus.table["id"], corpus.document_ids
    rankings = []
    if not is_ascending(ids):
        rankings.append(rank(ids, corpus.scratch) if "doc_id" in rows.names else corpus.ranking)
    current = None
    if "version" in rows.names:
        current = _current_rows(corpus, [*rankings, corpus.ranking] if "doc_id" in rows.names else rankings)
    if rankings and (repeat := rankings[0].first_repeat(corpus.scratch, current)):
        remedy = "Give each row its own id; chunks of one document share a doc_id, and its versions differ in version."
        raise rows.error(repeat[1], f"id {ids[repeat[1]].as_py()!r} repeats {rows.at(repeat[0])}. {remedy}")
    if current is not None and (superseded := len(rows) - np.count_nonzero(current)):
        audit.count("superseded_rows", superseded, "Rows of superseded versions", "They were left out.")
        corpus = corpus.keep(current)
    return corpus, source_ids


def store_vectors(
    batches: Iterable[Batch], writer: VectorWriter, part: str, audit: Audit, advance: Advance
) -> Iterator[Batch]:
    """Write each batch's vectors, and pass on its other columns."""
    zeros = 0
    for batch in map(with_dimensions_joined, filter(len, batches)):
        matrix = read_matrix(batch, writer.dimension)
        if (row := first(~matrix.present)) is not None:
            raise batch.place.error(row, f"the vector is empty. Every row of the {part} needs one.")
        writer.write(matrix.values)
        zeros += matrix.zeros
        advance(len(batch))
        yield replace(batch, table=batch.table.drop_columns("vector"))
    if part == "corpus":
        audit.count("zero_vectors", zeros, "Zero vectors in the corpus", "Their cosine with any vector counts as 0.")


def _settle_columns(rows: Gathered, audit: Audit) -> pa.Table:
    if len(rows.names) > MAX_COLUMNS:
        raise BadInput(f"The corpus has {len(rows.names):,} columns, and the limit is {MAX_COLUMNS:,}.")
    columns = {"id": id_column(rows, "id") if "id" in rows.names else _row_numbers(rows)}
    if rows.names and not {"id", "doc_id"} & set(rows.names):
        flag = f"--column id={[*id_like(rows.names), 'NAME'][0]}"
        audit.note(
            "row_number_ids",
            1,
            f"The corpus has no id column, so ids are row numbers. To use one, give a flag such as {flag}.",
        )
    if "doc_id" in rows.names:
        columns["doc_id"] = id_column(rows, "doc_id")
    key = list(columns)[-1]
    if columns[key].type == pa.int64() and pc.any(pc.equal(columns[key], -1)).as_py():
        audit.note("padding_id", 1, "A document has the id -1, which pads answers, so ids are stored as text.")
        columns[key] = text_ids(rows, key, columns[key].chunks)
    if "version" in rows.names:
        columns["version"] = number_column(rows, "version", pa.int64())
        if (row := pc.index(pc.less(columns["version"], 0).fill_null(True), True).as_py()) >= 0:
            raise rows.error(row, "version is empty or negative. Every row needs a whole number from 0 up.")
    for name in (name for name in rows.names if name not in ID_COLUMNS):
        column = time_column(rows, name) if name == "available_at" else attribute_column(rows, name, audit)
        if column is not None:
            columns[name] = column
    return pa.table(columns)


def _row_numbers(rows: Gathered) -> pa.ChunkedArray:
    return pa.chunked_array(rows.held(pa.array(np.arange(part.start, part.stop)) for part in steps(len(rows))))


def _current_rows(corpus: Corpus, rankings: Iterable[Ranking]) -> NDArray[np.bool_]:
    """Versions belong to documents, so a chunk is also superseded when a newer version has no chunk of its id."""
    versions = corpus.scratch.whole(corpus.table["version"]).to_numpy()
    current = corpus.scratch.zeros(len(versions), np.bool_)
    current[:] = True
    for ranking in rankings:
        newest = corpus.scratch.zeros(len(ranking.ids))
        for rows in steps(len(versions)):
            np.maximum.at(newest, ranking.of_row[rows], versions[rows] * current[rows])
        for rows in steps(len(versions)):
            current[rows] &= versions[rows] == newest[ranking.of_row[rows]]
    return current
