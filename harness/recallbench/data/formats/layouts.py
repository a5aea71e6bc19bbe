"""Files and folders that hold a whole dataset, each known by the names that its producer gives the parts."""

import glob
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from recallbench.base.errors import BadInput
from recallbench.data.batches import Batch
from recallbench.data.formats.beir import read_beir
from recallbench.data.formats.containers import CONTAINER_SUFFIXES, open_container
from recallbench.data.formats.files import File, Reader, find_files
from recallbench.data.formats.labels import with_labels
from recallbench.data.formats.names import Table
from recallbench.data.formats.neighbours import read_neighbours
from recallbench.data.formats.tags import with_tags
from recallbench.data.scratch import Scratch
from recallbench.data.source import Source, beside
from recallbench.v1.arrays import Metric

# VIBE's `normalized` is 1 - dot on unit vectors, so it ranks as the inner product does.
_METRICS: dict[str, Metric] = {
    **dict.fromkeys(("angular", "cosine"), "cosine"),
    **dict.fromkeys(("euclidean", "l2"), "l2"),
    **dict.fromkeys(("ip", "dot", "normalized"), "ip"),
}
# For each part of a folder, the first pattern that matches anything is the one. In VectorDBBench, train is the corpus.
_PATTERNS = {
    "corpus": ("corpus", "corpus[.-]*", "vectors.*", "*_base.?vecs", "base*bin*", "train*.parquet", "shuffle_train*"),
    "queries": ("queries", "queries.*", "*_query.?vecs", "query*bin", "test.parquet"),
    "corpus ids": ("corpus_ids.*", "ids.*"),
    "queries ids": ("query_ids.*", "queries_ids.*"),
    "training": ("training", "training.*", "*_learn.?vecs", "learn*bin"),
    "judgments": ("judgments.*", "qrels.*"),
    "neighbours": ("neighbours.*", "neighbors.*", "*_groundtruth.ivecs", "*.ibin", "*.gt"),
    "corpus tags": ("base*.spmat",),
    "query tags": ("query*.spmat",),
}
_SHARDED = ("corpus", "corpus[.-]*", "train*.parquet", "shuffle_train*", "queries", "training")


def open_source(reader: Reader, path: Path, scratch: Scratch) -> Source:
    if path.is_dir():
        return _folder(reader, path, scratch)
    files = find_files(path)
    if len(files) == 1 and files[0].suffix in CONTAINER_SUFFIXES and files[0].array is None:
        return _container(reader, files[0].path)
    return Source(corpus=reader.rows("corpus", files))


def _container(reader: Reader, path: Path) -> Source:
    """ann-benchmarks and VIBE, where `train` is the corpus; or the same arrays in an .npz or safetensors file."""
    with open_container(path) as container:
        names, distance = list(container.arrays), container.attributes.get("distance", "")
        distance = (distance.decode() if isinstance(distance, bytes) else str(distance)).lower()
    if distance and distance not in _METRICS:
        raise BadInput(f"{path} is measured by {distance} distance, and only cosine, ip and l2 are supported.")

    def part(*spellings: str) -> File | None:
        return next((File(path, name) for name in spellings if name in names), None)

    queries, training, neighbours = part("test", "queries"), part("learn", "training"), part("neighbors", "neighbours")
    return Source(
        corpus=reader.rows("corpus", [part("train", "corpus") or File(path)]),
        queries=reader.rows("queries", [queries]) if queries else None,
        training=reader.rows("training", [training]) if training else None,
        neighbours=read_neighbours(reader, neighbours) if neighbours else None,
        metric=_METRICS.get(distance),
    )


def _folder(reader: Reader, folder: Path, scratch: Scratch) -> Source:
    if (folder / "tests.jsonl").exists() and (folder / "vectors.npy").exists():
        # Imported here because its filters bring in the SQL parser, which is slow to load.
        from recallbench.data.formats.qdrant import read_filtered_set

        return read_filtered_set(reader, folder)
    texts = [sorted(folder.glob(f"{name}.jsonl*")) for name in ("corpus", "queries")]
    if (folder / "qrels").is_dir() and all(texts):
        return read_beir(reader, texts[0][0], texts[1][0], folder / "qrels")
    found = {part: _find_part(folder, part) for part in _PATTERNS}
    if not any(found.values()):
        return Source(corpus=reader.rows("corpus", find_files(folder)))

    def rows(table: Table) -> Iterator[Batch] | None:
        batches, ids = reader.rows(table, found[table]) if found[table] else None, found.get(f"{table} ids")
        return beside(batches, reader.rows(table, ids, ids=True)) if batches and ids else batches

    one = {part: files[0] if files else None for part, files in found.items()}
    neighbours = read_neighbours(reader, one["neighbours"]) if one["neighbours"] else None
    source = Source(rows("corpus"), rows("queries"), rows("judgments"), rows("training"), neighbours)
    if (labels := folder / "scalar_labels.parquet").exists() and source.corpus:
        source = replace(source, corpus=with_labels(source.corpus, reader.rows("corpus", [File(labels)]), scratch))
    return with_tags(source, reader, one["corpus tags"], one["query tags"])


def _find_part(folder: Path, part: str) -> list[File]:
    for pattern in _PATTERNS[part]:
        # An archive made on a Mac unpacks with a hidden `._NAME` beside each file.
        matches = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        if len(matches) > 1 and pattern not in _SHARDED:
            names = ", ".join(path.name for path in matches)
            raise BadInput(f"{folder} has several files that could be the {part}: {names}. Name each file by its flag.")
        if matches:
            return find_files(matches[0] if len(matches) == 1 else Path(glob.escape(str(folder))) / pattern)
    return []
