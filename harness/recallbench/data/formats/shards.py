"""Several files as one table, although their columns may differ."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from recallbench.data.audit import Audit
from recallbench.data.batches import Batch
from recallbench.data.formats.names import folded, is_vector_part


def joined_shards(shards: Iterable[Iterable[Batch]], audit: Audit) -> Iterator[Batch]:
    """Each column is spelled as the first file that has it spells it. One that a whole file lacks is noted."""
    first_files: dict[str, str] = {}
    names_by_file: dict[str, set[str]] = {}
    for shard in shards:
        earlier = list(first_files)
        for batch in shard:
            batch = _respelled(batch, earlier)
            if len(batch):
                names_by_file.setdefault(batch.place.file, set()).update(batch.table.column_names)
                for name in batch.table.column_names:
                    first_files.setdefault(name, batch.place.file)
            yield batch
    for name, having in first_files.items():
        lacking = [file for file, names in names_by_file.items() if name not in names]
        if lacking and not is_vector_part(name):
            others = f", nor in {len(lacking) - 1:,} more" if len(lacking) > 1 else ""
            where = f"is in {Path(having).name} but not in {Path(lacking[0]).name}{others}"
            audit.note("column_not_in_every_shard", len(lacking), f"Column {name!r} {where}. It is null in those rows.")


def _respelled(batch: Batch, earlier: list[str]) -> Batch:
    """Two columns of one file stay two, however alike their names."""
    names = batch.table.column_names
    if not earlier or not (new := set(names).difference(earlier)):
        return batch
    alike, spellings = Counter(map(folded, names)), {folded(name): name for name in earlier}
    renames = {name: spellings.get(folded(name), name) for name in new if alike[folded(name)] == 1}
    return batch.renamed(renames)
