"""Fresh queries for an imported corpus.

A set is a dataset of its own, inside its parent's folder. It has its own queries, judgments and ledger, and reads the
corpus from the parent. So nothing that earlier runs depend on changes.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recallbench.base.errors import BadInput, unknown_name
from recallbench.base.files import require_unused, staged_folder
from recallbench.base.progress import SILENT, Progress
from recallbench.data import manifest as stored
from recallbench.data import seeded
from recallbench.data.audit import Audit
from recallbench.data.batches import flags
from recallbench.data.building import check_choices, item_ids
from recallbench.data.corpus import ID_COLUMNS, Corpus
from recallbench.data.dataset import Dataset
from recallbench.data.embedding import Embedder
from recallbench.data.fingerprints import fingerprints, tags
from recallbench.data.formats.files import Paths, Reader, find_files
from recallbench.data.formats.names import Naming
from recallbench.data.hashing import describe_files, table_hash
from recallbench.data.importing import with_files
from recallbench.data.judgments import gather_judgments, match_judgments
from recallbench.data.manifest import Manifest
from recallbench.data.overlap import audit_queries, audit_self_matches, check_filters
from recallbench.data.queries import Queries, write_table
from recallbench.data.query_list import item_queries, read_queries, with_splits
from recallbench.data.scratch import Scratch, steps
from recallbench.data.settings import DEFAULT_QUERY_COUNT, Settings
from recallbench.data.source import Source, Stream
from recallbench.data.tenants import with_tenant_filters
from recallbench.data.vector_file import VectorFile
from recallbench.v1.arrays import Vectors

_NAME = re.compile(r"\w[\w.-]{0,99}")
_SETTINGS = ("criterion", "exclude_self", "query_count", "tenant_column", "seed")
_LOCK = ".query-sets.lock"
_SPLITS = ("validation", "test")


def add_queries(
    data: str | Path,
    name: str,
    queries: Paths | None = None,
    *,
    query_ids: Paths | None = None,
    judgments: Paths | None = None,
    columns: Mapping[str, str] | None = None,
    split: str | None = None,
    embed: str | None = None,
    progress: Progress = SILENT,
    **settings: Any,
) -> Dataset:
    """Make `data`/query-sets/`name`, as `recallbench add-queries` does. `settings` are those of import's queries."""
    for setting in settings.keys() - _SETTINGS:
        raise unknown_name("setting of a query set:", setting, _SETTINGS)
    if not _NAME.fullmatch(name):
        raise BadInput(f"{name!r} cannot name a query set. Use up to 100 letters, digits, dots, dashes or underscores.")
    if split is not None and split not in _SPLITS:
        raise unknown_name("split", split, _SPLITS)
    chosen, parent = Settings(**settings), Dataset.open(data).parent
    if not (queries or query_ids or chosen.exclude_self):
        raise BadInput("There are no queries. Give --queries FILE, or sample the corpus's items with --exclude-self.")
    out = parent.path / stored.QUERY_SETS / name
    require_unused(out)
    reader = Reader(Naming(columns), Audit())
    rows = with_files(reader, "queries", None, queries, query_ids)
    judged = gather_judgments(reader.rows("judgments", find_files(judgments)), reader.audit) if judgments else None
    check_choices(Source((), rows, None if judged is None else ()), chosen)
    reader.naming.require_all_used()
    if embed is not None:
        rows = _embedded(rows, parent, embed)
    # Imported here because it is slow to load, and every command loads this package.
    from filelock import FileLock

    # Sets are added one at a time, since each must be fresh against all the others.
    with (
        progress.step("Reading and auditing the queries"),
        FileLock(parent.path / _LOCK),
        staged_folder(out) as folder,
    ):
        corpus = _corpus(parent, Scratch(folder))
        sets = [path.parent for path in out.parent.glob(f"[!.]*/{stored.MANIFEST}")]
        earlier = [Queries.load(folder) for folder in (parent.path, *sets)]
        added = _read(parent, corpus, rows, judged, earlier, chosen, reader.audit)
        if split is not None:
            added = added.with_column("split", pa.repeat(split, len(added)))
        added = with_splits(added, chosen.seed)
        audit_queries(added, parent.attribute_schema, reader.audit)
        if not chosen.exclude_self:
            audit_self_matches(corpus.stored, added, reader.audit)
        _require_fresh(added, earlier, None if chosen.exclude_self else parent.training, reader.audit)
        judged = None if judged is None else match_judgments(judged, added, corpus.documents, reader.audit)
        added.save(folder)
        if judged is not None:
            write_table(judged, folder / stored.JUDGMENTS)
        _manifest(parent.manifest, name, added, judged, chosen, reader, folder).save(folder)
    return Dataset.open(out)


def _corpus(parent: Dataset, scratch: Scratch) -> Corpus:
    ids = parent.attributes([name for name in ID_COLUMNS if name in parent.attribute_schema.names])
    tagged = scratch.zeros(len(ids), np.uint32)
    for rows in steps(len(ids)):
        tagged[rows] = tags(parent.vectors[rows])
    return Corpus(ids, VectorFile(parent.vectors, tagged, parent.hashes.vectors, scratch))


def _embedded(rows: Stream | None, parent: Dataset, model: str) -> Stream:
    space = parent.manifest.space
    if rows is None or space.model is None:
        raise BadInput("--embed applies only with --queries, and to a dataset that was imported with --embed.")
    embedder = Embedder(model, space.preprocessing.get("document_prefix"), space.preprocessing.get("query_prefix"))
    if (embedder.space.revision, embedder.space.preprocessing) != (space.revision, space.preprocessing):
        raise BadInput(f"The corpus was embedded by {space.model}@{space.revision}, and the queries must be too.")
    return embedder.queries(rows)


def _read(
    parent: Dataset,
    corpus: Corpus,
    rows: Stream | None,
    judged: pa.Table | None,
    earlier: list[Queries],
    settings: Settings,
    audit: Audit,
) -> Queries:
    if rows is not None:
        queries, read = read_queries(rows, corpus, settings.exclude_self, audit)
        check_filters(queries, parent.attribute_schema, read.at)
    else:
        ids = item_ids(corpus, judged, replace(settings, query_count=2**62))
        asked = pa.chunked_array([chunk for one in earlier for chunk in one.table["id"].cast(pa.string()).chunks])
        ids = ids.filter(~flags(pc.is_in(ids.cast(pa.string()), asked)))
        if not len(ids):
            raise BadInput("Every item has been a query already, so there are no fresh ones.")
        count = min(len(ids), settings.query_count or (DEFAULT_QUERY_COUNT if judged is None else len(ids)))
        queries = item_queries(corpus, ids.take(seeded.sample(len(ids), count, settings.seed)), exclude=True)
    if settings.tenant_column:
        queries = with_tenant_filters(queries, parent.attributes([settings.tenant_column]), settings, corpus.scratch)
        check_filters(queries, parent.attribute_schema, "Query {}".format)
    return queries


def _require_fresh(added: Queries, earlier: list[Queries], training: Vectors | None, audit: Audit) -> None:
    """A set starts with an empty ledger, which would be untrue of test queries that were used before.

    Real traffic repeats its popular queries, so some overlap is only reported.
    """
    tested = flags(pc.equal(added.table["split"], "test")) & added.has_vector
    seen = [fingerprints(one.vectors)[one.has_vector] for one in earlier]
    seen += [] if training is None else [fingerprints(training)]
    repeated = tested & np.isin(fingerprints(added.vectors), np.concatenate(seen))
    if repeated.sum() > tested.sum() / 2:
        raise BadInput(
            f"{repeated.sum():,} of the {tested.sum():,} test queries have the vector of an earlier query or a "
            "training vector, so they are not fresh. Give queries that the dataset has not seen."
        )
    what = "Test queries with the vector of an earlier query or a training vector"
    audit.examples(
        "queries_seen_before", added.table["id"].filter(repeated), what, "Earlier tuning may have seen them."
    )


def _manifest(
    parent: Manifest,
    name: str,
    queries: Queries,
    judged: pa.Table | None,
    settings: Settings,
    reader: Reader,
    folder: Path,
) -> Manifest:
    splits = queries.table["split"].to_pylist()
    counts = {"queries": len(splits), "judgments": 0 if judged is None else len(judged)}
    own = {
        "name": f"{parent.name}/{name}",
        "query_set": name,
        "criterion": None if judged is None else settings.criterion or parent.criterion,
        "seed": settings.seed,
        "counts": parent.counts.model_copy(update=counts | {split: splits.count(split) for split in _SPLITS}),
        "hashes": parent.hashes.model_copy(update={"judgments": None if judged is None else table_hash(judged)}),
        "findings": tuple(reader.audit.findings),
        "sources": tuple(reader.sources.values()),
        "files": describe_files(folder, {}),
    }
    return parent.model_copy(update=own)
