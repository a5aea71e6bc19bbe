"""Hashes of content and of stored files."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recallbench.base.errors import BadInput
from recallbench.base.files import cache_folder
from recallbench.data.manifest import StoredFile
from recallbench.data.scratch import steps, text_buffers

NPY_HEADER_BYTES = 128
_ALWAYS_HASH_BYTES = 2**20


def table_hash(table: pa.Table) -> str:
    """Depends on names, types and values in row order, and not on column order, chunking or Arrow's buffers."""
    digest = hashlib.sha256()
    for name in sorted(table.column_names):
        digest.update(hashlib.sha256(name.encode()).digest() + _column_hash(table[name]))
    return digest.hexdigest()


def _column_hash(column: pa.ChunkedArray) -> bytes:
    present, lengths, values = hashlib.sha256(), hashlib.sha256(), hashlib.sha256()
    is_list = pa.types.is_list(column.type)
    for chunk in (piece[rows] for piece in column.chunks for rows in steps(len(piece))):
        present.update(chunk.is_valid().to_numpy(zero_copy_only=False))
        chunk = chunk.drop_null()
        if is_list:
            lengths.update(pc.list_value_length(chunk).to_numpy())
        elif not pa.types.is_string(chunk.type):
            values.update(chunk.to_numpy(zero_copy_only=False).view(np.uint8))
        elif len(chunk):
            offsets, text = text_buffers(chunk)
            lengths.update(np.diff(offsets).data)
            values.update(text.data)
    if is_list:
        values.update(
            _column_hash(pa.chunked_array([part.flatten() for part in column.chunks], column.type.value_type))
        )
    kind = b"list" if is_list else str(column.type).encode()
    return hashlib.sha256(kind + present.digest() + lengths.digest() + values.digest()).digest()


def file_hash(path: Path) -> str:
    """An .npy file's header is hashed last, because it is written last: only then is the row count known."""
    with path.open("rb") as file:
        header = file.read(NPY_HEADER_BYTES if path.suffix == ".npy" else 0)
        digest = hashlib.file_digest(file, "sha256")
    digest.update(header)
    return digest.hexdigest()


def describe_file(path: Path, sha256: str | None = None) -> StoredFile:
    status = path.stat()
    return StoredFile(bytes=status.st_size, modified_ns=status.st_mtime_ns, sha256=sha256 or file_hash(path))


def describe_files(folder: Path, sha256: Mapping[str, str | None]) -> dict[str, StoredFile]:
    """`sha256` has the hashes that are known already. Hidden files are the system's, such as macOS's or NFS's."""
    names = sorted(path.name for path in folder.glob("[!.]*"))
    with ThreadPoolExecutor() as hashers:
        return dict(
            zip(names, hashers.map(describe_file, map(folder.joinpath, names), map(sha256.get, names)), strict=True)
        )


def require_unchanged(folder: Path, files: Mapping[str, StoredFile]) -> None:
    for name, stored in files.items():
        if not (folder / name).is_file():
            raise BadInput(f"{folder / name} is missing. Import the data again.")
        if not _is_unchanged(folder / name, stored):
            raise BadInput(f"{folder / name} has changed since it was imported. Import the data again.")


def _is_unchanged(path: Path, stored: StoredFile) -> bool:
    status = path.stat()
    if status.st_size != stored.bytes:
        return False
    if status.st_size <= _ALWAYS_HASH_BYTES:
        return file_hash(path) == stored.sha256
    if status.st_mtime_ns == stored.modified_ns:
        return True
    # A copy has a new time. It is hashed once, and remembered outside the folder, which may be read-only.
    stamp = cache_folder("verified") / f"{stored.sha256}-{status.st_ino}-{status.st_ctime_ns}-{status.st_mtime_ns}"
    if not stamp.exists() and file_hash(path) == stored.sha256:
        stamp.touch()
    return stamp.exists()
