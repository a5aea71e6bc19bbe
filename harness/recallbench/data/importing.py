"""Users' files to a dataset: find the parts, lay them side by side, and build."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from recallbench.base.errors import BadInput
from recallbench.base.files import require_unused
from recallbench.base.progress import SILENT, Progress
from recallbench.data.audit import Audit
from recallbench.data.building import build, check_choices
from recallbench.data.dataset import Dataset
from recallbench.data.embedding import Embedder
from recallbench.data.formats.files import File, Paths, Reader, find_files
from recallbench.data.formats.layouts import open_source
from recallbench.data.formats.names import Naming, Table
from recallbench.data.formats.neighbours import read_neighbours
from recallbench.data.formats.tags import with_tags
from recallbench.data.public import locate
from recallbench.data.scratch import Scratch
from recallbench.data.settings import Settings
from recallbench.data.source import Source, Stream, beside, peek


def import_dataset(
    out: str | Path,
    source: str | Path | None = None,
    *,
    corpus: Paths | None = None,
    queries: Paths | None = None,
    corpus_ids: Paths | None = None,
    query_ids: Paths | None = None,
    judgments: Paths | None = None,
    training: Paths | None = None,
    neighbours: str | Path | None = None,
    corpus_tags: str | Path | None = None,
    query_tags: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    embed: str | None = None,
    document_prefix: str | None = None,
    query_prefix: str | None = None,
    progress: Progress = SILENT,
    **settings: Any,
) -> Dataset:
    """Make a dataset from files, as `recallbench import` does. `settings` are the fields of `Settings`."""
    chosen = Settings(**settings)
    require_unused(Path(out))
    if embed is None and (document_prefix is not None or query_prefix is not None):
        raise BadInput("--document-prefix and --query-prefix apply only with --embed.")
    reader = Reader(Naming(columns), Audit())
    scratch = Scratch(next(folder for folder in Path(out).resolve().parents if folder.is_dir()))
    found = Source() if source is None else open_source(reader, locate(source, progress), scratch)
    if source is not None and corpus and found == Source(found.corpus):
        found = replace(found, corpus=_more_than_vectors(found.corpus or (), reader, corpus, source))
    if found.neighbours and (corpus or queries or embed or chosen.metric not in (None, found.metric or chosen.metric)):
        message = "The source's neighbours were made with other vectors or another metric, and are not used."
        reader.audit.note("supplied_reference_unused", 1, message)
        found = replace(found, neighbours=None)
    parts = replace(
        found,
        corpus=with_files(reader, "corpus", found.corpus, corpus, corpus_ids),
        queries=with_files(reader, "queries", found.queries, queries, query_ids),
        judgments=_started(reader.rows("judgments", find_files(judgments)) if judgments else found.judgments),
        training=_started(reader.rows("training", find_files(training)) if training else found.training),
        neighbours=read_neighbours(reader, _one(neighbours)) if neighbours else found.neighbours,
        criterion=None if judgments else found.criterion,
    )
    parts = with_tags(
        parts, reader, _one(corpus_tags) if corpus_tags else None, _one(query_tags) if query_tags else None
    )
    reader.naming.require_all_used()
    if reader.read_words and parts.queries is None and not chosen.hold_out:
        chosen = replace(chosen, exclude_self=True)
    if embed is not None:
        check_choices(parts, chosen)
        with progress.step(f"Loading {embed}"):
            parts, chosen = _embedded(parts, chosen, Embedder(embed, document_prefix, query_prefix))
    return build(Path(out), replace(parts, files=tuple(reader.sources.values())), chosen, reader.audit, progress)


def _more_than_vectors(own: Stream, reader: Reader, corpus: Paths, source: str | Path) -> Stream:
    """A shell turns `--corpus *.npy` into one shard for the flag and another for SOURCE, which would go unused."""
    names, own = peek(own)
    if set(names) <= {"vector", *peek(reader.rows("corpus", find_files(corpus)))[0]}:
        raise BadInput(
            f"{source} was given as SOURCE, but adds nothing to --corpus. If it is a shard, put the glob in quotes, "
            "as in --corpus 'part-*.npy', or repeat the flag."
        )
    return own


def with_files(
    reader: Reader, table: Table, own: Stream | None, files: Paths | None, ids: Paths | None
) -> Stream | None:
    """A source's own rows, with vectors and ids from other files in the same order."""
    rows = own
    if files:
        shards = find_files(files)
        rows = reader.rows(table, shards)
        if len(find_files(ids)) != len(shards) if ids else own is not None:
            _note_shard_order(shards, reader.audit)
        if own is not None:
            names, own = peek(own)
            # Plain vectors leave nothing to line up with, so the given file takes their place.
            rows = rows if names == ["vector"] else beside(rows, own)
    if ids:
        if rows is None:
            raise BadInput(f"Ids were given for the {table}, but no vectors. Give --{table} FILE.")
        names, id_rows = peek(reader.rows(table, find_files(ids), ids=True))
        if not {"id", "doc_id"} & set(names):
            problem = "it needs one id a line, one axis, or a column named id"
            raise BadInput(f"{find_files(ids)[0].path} gives no ids for the {table}: {problem}.")
        rows = beside(rows, id_rows)
    return _started(rows)


def _note_shard_order(shards: list[File], audit: Audit) -> None:
    """Ids that were listed by `cat` or `sorted` would have part-10 before part-2."""
    for earlier, later in pairwise(shard.path for shard in shards):
        if str(earlier) > str(later):
            message = f"{earlier.name} was read before {later.name}, which is not the alphabet's order."
            audit.note("shard_order", 1, f"{message} The ids must follow it; repeating the flag sets another.")
            return


def _started(rows: Stream | None) -> Stream | None:
    """The same rows with their first batch read, so that a wrong file or column shows at once."""
    return None if rows is None else peek(rows)[1]


def _one(path: str | Path) -> File:
    files = find_files(path)
    if len(files) > 1:
        raise BadInput(f"{path} matches {len(files)} files, and only one can be used here.")
    return files[0]


def _embedded(parts: Source, settings: Settings, embedder: Embedder) -> tuple[Source, Settings]:
    def embed_training(rows: Stream) -> Stream:
        names, rows = peek(rows)
        return rows if "vector" in names else embedder.documents(rows)

    embedded = replace(
        parts,
        corpus=embedder.documents(parts.corpus or ()),
        queries=None if parts.queries is None else embedder.queries(parts.queries),
        training=None if parts.training is None else embed_training(parts.training),
        metric=embedder.metric,
    )
    space = embedder.space.model_copy(update={"id": settings.space} if isinstance(settings.space, str) else {})
    return embedded, replace(settings, space=space)
