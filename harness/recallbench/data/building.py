"""From rows to a dataset folder: the one path that files, arrays and database exports all take."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recallbench.base.errors import BadInput
from recallbench.base.files import staged_folder
from recallbench.base.progress import SILENT, Progress
from recallbench.data import manifest as stored
from recallbench.data import seeded
from recallbench.data.audit import Audit
from recallbench.data.batches import Rows, memory_batches
from recallbench.data.corpus import ID_COLUMNS, Corpus, read_corpus
from recallbench.data.dataset import Dataset
from recallbench.data.hashing import describe_files, table_hash
from recallbench.data.ids import ids_as
from recallbench.data.judgments import gather_judgments, match_judgments, require_named_ids
from recallbench.data.manifest import Counts, Hashes, Manifest, Space
from recallbench.data.overlap import audit_corpus, audit_queries, check_filters
from recallbench.data.queries import Queries, write_table
from recallbench.data.query_list import item_queries, read_queries, with_splits
from recallbench.data.scratch import Scratch, steps
from recallbench.data.settings import DEFAULT_QUERY_COUNT, Settings
from recallbench.data.source import Source
from recallbench.data.supplied import supplied_reference
from recallbench.data.tenants import seeded_attributes, with_tenant_filters
from recallbench.data.training import store_training
from recallbench.data.vector_file import VectorFile


@dataclass(frozen=True)
class _Content:
    corpus: Corpus
    attributes: pa.Table
    queries: Queries
    judgments: pa.Table | None
    training: VectorFile | None
    supplied: pa.Table | None


def create_dataset(
    out: str | Path,
    *,
    corpus: Rows,
    queries: Rows | None = None,
    judgments: Rows | None = None,
    training: Rows | None = None,
    progress: Progress = SILENT,
    **settings: Any,
) -> Dataset:
    """Make a dataset from arrays, Arrow tables, or streams of Arrow batches such as a database export.

    `settings` are the fields of `Settings`, of which `metric` is required. The audit is the same as for files.
    """
    optional = {"queries": queries, "judgments": judgments, "training": training}
    streams: dict[str, Any] = {name: memory_batches(rows, name) for name, rows in optional.items() if rows is not None}
    return build(
        Path(out), Source(memory_batches(corpus, "corpus"), **streams), Settings(**settings), Audit(), progress
    )


def build(out: Path, parts: Source, settings: Settings, audit: Audit, progress: Progress) -> Dataset:
    check_choices(parts, settings)
    settings = replace(
        settings, metric=settings.metric or parts.metric, criterion=settings.criterion or parts.criterion
    )
    if settings.metric is None:
        raise BadInput("The source does not say how its vectors are compared. Give --metric cosine, ip or l2.")
    with staged_folder(out) as folder:
        content = _read(parts, settings, folder, audit, progress)
        with progress.step("Auditing and saving"), ThreadPoolExecutor(1) as saver:
            saved = saver.submit(_save_tables, content, folder)
            audit_corpus(content.corpus.stored, content.queries, settings.exclude_self, audit)
            manifest = _manifest(content, settings.name or out.resolve().name, parts, settings, audit)
            saved.result()
            known = {stored.VECTORS: manifest.hashes.vectors, stored.TRAINING: manifest.hashes.training}
            manifest.model_copy(update={"files": describe_files(folder, known)}).save(folder)
    return Dataset.open(out)


def check_choices(parts: Source, settings: Settings) -> None:
    if parts.corpus is None:
        raise BadInput("There is no corpus. Give a SOURCE that holds one, or --corpus FILE.")
    if parts.queries is None and not (settings.hold_out or settings.exclude_self):
        raise BadInput(
            "There are no queries. Give --queries FILE, take some out of the corpus with --hold-out N, or query with "
            "the corpus's own items with --exclude-self."
        )
    if parts.queries is not None and (settings.hold_out or settings.query_count):
        raise BadInput("--hold-out and --query-count draw queries from the corpus, but queries were given.")
    if settings.criterion and parts.judgments is None:
        raise BadInput("--criterion describes judgments, but there are none. Give --judgments FILE.")


def _read(parts: Source, settings: Settings, folder: Path, audit: Audit, progress: Progress) -> _Content:
    judgments = None if parts.judgments is None else gather_judgments(parts.judgments, audit)
    # The small files are read first, so that a fault in one shows before the long wait for the corpus.
    query_batches = None if parts.queries is None else list(parts.queries)
    with progress.step("Reading the corpus") as advance:
        corpus, source_ids = read_corpus(parts.corpus or (), Scratch(folder), audit, advance)
    at: Callable[[int], str] = "Query {}".format
    if query_batches is not None:
        queries, rows = read_queries(query_batches, corpus, settings.exclude_self, audit)
        at = rows.at
    elif settings.hold_out:
        corpus, queries = _hold_out(corpus, settings.hold_out, settings.seed)
    else:
        queries = item_queries(corpus, item_ids(corpus, judgments, settings), exclude=True)
    attributes = seeded_attributes(corpus, settings)
    if parts.filters:
        queries = queries.where(parts.filters(attributes.schema))
    check_filters(queries, attributes.schema, at)
    if settings.tenants or settings.tenant_column:
        queries = with_tenant_filters(queries, attributes, settings, corpus.scratch)
        check_filters(queries, attributes.schema, at)
    queries = with_splits(queries, settings.seed)
    audit_queries(queries, attributes.schema, audit)
    if judgments is not None:
        require_named_ids(judgments["doc_id"], corpus.table, "corpus")
        judgments = match_judgments(judgments, queries, corpus.documents, audit)
    training = None
    if parts.training is not None:
        # Items that stay in the corpus are the index's own data, even when they serve as queries.
        unseen = queries.vectors[queries.has_vector & (not settings.exclude_self)]
        with progress.step("Reading the training set") as advance:
            training = store_training(parts.training, folder, corpus.stored, unseen, audit, advance)
    supplied = None
    if parts.neighbours and (settings.hold_out or settings.exclude_self or settings.tenants or settings.tenant_column):
        message = "The supplied neighbours were made without these exclusions or filters, and are not used."
        audit.note("supplied_reference_unused", 1, message)
    elif parts.neighbours:
        supplied = supplied_reference(parts.neighbours, queries, source_ids, audit)
    return _Content(corpus, attributes, queries, judgments, training, supplied)


def _hold_out(corpus: Corpus, count: int, seed: int) -> tuple[Corpus, Queries]:
    documents = corpus.documents
    if count >= len(documents):
        raise BadInput(f"--hold-out {count} would leave none of the corpus's {len(documents):,} documents.")
    held = seeded.sample(len(documents), count, seed)
    queries = item_queries(corpus, documents.ids.take(held), exclude=False)
    stays = corpus.scratch.zeros(len(documents.of_row), np.bool_)
    for rows in steps(len(stays)):
        stays[rows] = ~np.isin(documents.of_row[rows], held)
    return corpus.keep(stays), queries


def item_ids(corpus: Corpus, judgments: pa.Table | None, settings: Settings) -> pa.Array:
    """The items to ask about: those that are judged, with or without a vector, or else a sample."""
    if judgments is None:
        ids, count = corpus.documents.ids, settings.query_count or DEFAULT_QUERY_COUNT
    else:
        ids = pc.unique(judgments["query_id"])
        typed = ids_as(ids, corpus.document_ids.type)
        ids, count = (ids if typed.null_count else typed).sort(), settings.query_count or len(ids)
    return ids.take(seeded.sample(len(ids), min(count, len(ids)), settings.seed))


def _save_tables(content: _Content, folder: Path) -> None:
    corpus = content.corpus
    versions = ["version"] if "version" in corpus.table.column_names else []
    if corpus.in_id_order:
        documents = corpus.table.select(versions).add_column(0, "id", corpus.document_ids)
    else:
        documents = pa.table({"id": corpus.documents.ids} | dict.fromkeys(versions, corpus.documents.versions))
        np.save(folder / stored.ROW_DOCUMENTS, corpus.documents.of_row)
    tables = {
        stored.ATTRIBUTES: content.attributes,
        stored.DOCUMENTS: documents,
        stored.JUDGMENTS: content.judgments,
        stored.SUPPLIED_REFERENCE: content.supplied,
    }
    with ThreadPoolExecutor(2) as writers:
        writes = [
            writers.submit(write_table, table, folder / name) for name, table in tables.items() if table is not None
        ]
    for write in writes:
        write.result()
    content.queries.save(folder)


def _manifest(content: _Content, name: str, parts: Source, settings: Settings, audit: Audit) -> Manifest:
    corpus, attributes, training, judgments = content.corpus, content.attributes, content.training, content.judgments
    id_columns = [column for column in ID_COLUMNS if column in attributes.column_names]
    hashes = Hashes(
        ids=table_hash(attributes.select(id_columns)),
        attributes=table_hash(attributes.drop_columns(id_columns)),
        vectors=corpus.stored.sha256,
        training=training.sha256 if training else None,
        judgments=None if judgments is None else table_hash(judgments),
    )
    splits = content.queries.table["split"].to_pylist()
    counts = Counts(
        rows=len(attributes),
        documents=len(attributes) if corpus.in_id_order else len(corpus.documents),
        max_chunks=corpus.max_chunks,
        queries=len(splits),
        validation=splits.count("validation"),
        test=splits.count("test"),
        judgments=0 if judgments is None else len(judgments),
        training=len(training.vectors) if training else 0,
    )
    space = settings.space or f"vectors:{hashes.vectors[:16]}"
    assert settings.metric is not None
    return Manifest(
        name=name,
        metric=settings.metric,
        dimension=corpus.stored.vectors.shape[1],
        space=Space(id=space) if isinstance(space, str) else space,
        criterion=settings.criterion,
        synthetic=settings.synthetic,
        string_ids=pa.types.is_string(corpus.document_ids.type),
        versioned="version" in id_columns,
        seed=settings.seed,
        counts=counts,
        hashes=hashes,
        findings=tuple(audit.findings),
        sources=parts.files,
        files={},
    )
