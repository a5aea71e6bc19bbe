import gzip
import json
import struct

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

from tests.data.samples import VECTORS, column, findings, refused, table, write_bin, write_jsonl, write_vecs


def bfloat16(path):
    data = (VECTORS.view(np.uint32) >> 16).astype("<u2").tobytes()
    header = json.dumps({"x": {"dtype": "BF16", "shape": VECTORS.shape, "data_offsets": [0, len(data)]}}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)


def hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=VECTORS, chunks=(5, 4), compression="gzip")


def parquet(kind):
    return lambda path: pq.write_table(pa.table({"emb": pa.array(VECTORS.tolist(), kind)}), path, row_group_size=5)


def cells(form):
    return lambda path: path.write_text("vector\n" + "".join(f'"{form(row)}"\n' for row in VECTORS))


WRITERS = {
    **{f"{item}.npy": lambda path, item=item: np.save(path, VECTORS.astype(item)) for item in ("f2", "f8", "i1", "u1")},
    "big-endian.npy": lambda path: np.save(path, VECTORS.astype(">f4")),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(VECTORS)),
    "a.npz": lambda path: np.savez_compressed(path, VECTORS),
    "a.safetensors": lambda path: safetensors.numpy.save_file({"x": VECTORS.astype("f2")}, path),
    "bf16.safetensors": bfloat16,
    "a.h5": hdf5,
    "a.fvecs": lambda path: write_vecs(path, VECTORS, "<f4"),
    "a.ivecs": lambda path: write_vecs(path, VECTORS, "<i4"),
    "a.bvecs": lambda path: write_vecs(path, VECTORS, "u1"),
    "a.fbin": lambda path: write_bin(path, VECTORS, "<f4"),
    "a.u8bin.crop_nr_12": lambda path: write_bin(path, VECTORS, "u1"),
    "a.I8BIN": lambda path: write_bin(path, VECTORS, "i1"),
    "list.parquet": parquet(pa.list_(pa.float64())),
    "large.parquet": parquet(pa.large_list(pa.float32())),
    "fixed.parquet": parquet(pa.list_(pa.float32(), 4)),
    "bare.jsonl": lambda path: write_jsonl(path, VECTORS.tolist()),
    "array.json": lambda path: path.write_text(json.dumps([{"embedding": row} for row in VECTORS.tolist()], indent=1)),
    "pgvector.csv": cells(lambda row: json.dumps(row.tolist(), separators=(",", ":"))),
    "postgres.csv": cells(lambda row: "{" + ",".join(map(str, row)) + "}"),
    "numpy.csv": cells(lambda row: np.array2string(row, max_line_width=10)),
}


def written(folder, name):
    WRITERS[name](folder / name)
    return folder / name


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_vectors(load_corpus, create, tmp_path, name):
    dataset = load_corpus(written(tmp_path, name))
    assert np.array_equal(dataset.vectors, VECTORS)
    assert dataset.hashes == create().hashes


BINARY = ["f8.npy", "a.npz", "a.safetensors", "a.h5", "a.fvecs", "a.fbin", "list.parquet"]


@pytest.mark.parametrize("name", [*BINARY, "bare.jsonl", "array.json", "pgvector.csv"])
def test_a_file_cut_short_is_refused_by_name(load_corpus, tmp_path, name):
    path = written(tmp_path, name)
    path.write_bytes(path.read_bytes()[:-7])
    with refused(name):
        load_corpus(path)


def npy_header(shape):
    text = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}\n".encode()
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text + bytes(64)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.fbin", struct.pack("<II", 2**32 - 1, 1000) + bytes(16), "header says 4,294,967,295 rows"),
        ("a.fbin", struct.pack("<II", 1, 2**31), "must be from 1 to 65,536"),
        ("a.fbin", b"\x01", "too few even for its header"),
        ("a.fvecs", struct.pack("<i", -4) + bytes(16), "the dimension is -4"),
        ("a.fvecs", struct.pack("<ifif", 1, 1, 2, 1), "row 1: the dimension is 2, not 1"),
        ("a.npy", npy_header((10**12, 128)), "not a whole .npy"),
        ("a.npy", npy_header((2**62, 2**62)), "not a whole .npy"),
        ("a.npy", npy_header((-1, 4)), "not a whole .npy"),
        ("a.npy", npy_header((16,)), "need two axes"),
        ("a.npy", npy_header((3, 4)), "16 bytes follow the array"),
        ("a.npy", npy_header((2, 2)).replace(b"'<f4', ", b"'<f16',"), "a.npy"),
        ("a.safetensors", struct.pack("<Q", 2**60), "not a whole .safetensors"),
        ("a.bin", b"999999999999 4\nword ", "row 0: the file is cut short"),
        ("a.bin", struct.pack("<II", 1, 4) + bytes(16), "end its name with .fbin"),
        ("a.vec", b"3 2\na 1 2\n", "has 1 vectors, but its first line says 3"),
        ("a.txt", b"0.5 1 2\n0.7 3 4\n", "could be an id or a vector's first value"),
        ("a.npy", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.npy", b"", "is empty"),
        ("a.pkl", b"x", "is a pickle"),
        ("a.fvecs.gz", b"x", "Unpack it first"),
        ("a.jsonl.gz", gzip.compress(b"[1,2,3,4]\n" * 50)[:-12], "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_impossible_headers_and_wrong_files_are_refused(load_corpus, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with refused(message):
        load_corpus(tmp_path / name)


def test_an_hdf5_array_that_was_never_written_is_refused(load_corpus, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (10**11, 4), "f4", chunks=(100, 4))
    with refused("not all in the file"):
        load_corpus(tmp_path / "a.h5")


def test_pickled_arrays_are_never_loaded(load_corpus, tmp_path):
    np.save(tmp_path / "a.npy", np.array([[1.0, 2.0]], object))
    with refused("pickled Python objects"):
        load_corpus(tmp_path / "a.npy")


def test_shards_are_read_in_natural_order_and_errors_name_the_shard(load_corpus, tmp_path):
    (shards := tmp_path / "shards").mkdir()
    (shards / "_SUCCESS").touch()
    for number, row in enumerate(VECTORS):
        np.save(shards / f"part-{number}.npy", row[None])
    assert np.array_equal(load_corpus(shards).vectors, VECTORS)
    assert np.array_equal(load_corpus(shards / "part-*.npy").vectors, VECTORS)
    np.save(shards / "part-10.npy", np.full((1, 4), np.inf))
    with refused("part-10.npy, row 0"):
        load_corpus(shards)


def test_a_column_s_type_is_settled_over_all_shards(load_corpus, tmp_path):
    pq.write_table(table(id=[1], n=[1], kind=[1]), tmp_path / "0.parquet")
    pq.write_table(
        table(id=["02"], n=[2.5], kind=["a"], late=[{"on": True}], source=VECTORS[1:]), tmp_path / "1.parquet"
    )
    dataset = load_corpus(tmp_path / "*.parquet")
    expected = {"id": ["1", "02"], "n": [1.0, 2.5], "kind": ["1", "a"], "late.on": [None, True]}
    assert dataset.attributes(dataset.attribute_schema.names).to_pydict() == expected
    assert findings(dataset) == {"mixed_types": 1, "column_not_in_every_shard": 1}


def test_an_array_is_chosen_by_name(load_corpus, tmp_path):
    np.savez(path := tmp_path / "a.npz", items=VECTORS, names=np.array([f"{number:03}" for number in range(12)]))
    with refused("Name one"):
        load_corpus(path)
    assert column(load_corpus(f"{path}:items", corpus_ids=f"{path}:names"), "id")[7] == "007"


@pytest.mark.parametrize(
    ("name", "text"),
    [("i.txt", "007\r\n\r\ntext\r\nNA"), ("i.csv", "ID,n\n007,1\ntext,2\nNA,3\n"), ("i.json", '["007", "text", "NA"]')],
)
def test_ids_can_come_from_a_file_of_their_own(load_corpus, tmp_path, name, text):
    np.save(tmp_path / "three.npy", VECTORS[:3])
    np.save(tmp_path / "all.npy", VECTORS)
    (tmp_path / name).write_text(text)
    assert column(load_corpus(tmp_path / "three.npy", corpus_ids=tmp_path / name), "id") == ["007", "text", "NA"]
    with refused(f"gives 12 rows, but .*{name} gives 3"):
        load_corpus(tmp_path / "all.npy", corpus_ids=tmp_path / name)


@pytest.mark.parametrize("header", ["", "4 2\n"])
def test_word_tokens_keep_their_spaces_and_the_first_of_a_repeat_wins(load, tmp_path, header):
    (tmp_path / "w.txt").write_text(f"{header}the 1 2 \n\u00a0 3 4\n. . . 5 6\nthe 7 8\n", encoding="utf-8")
    dataset = load(tmp_path / "w.txt")
    assert column(dataset, "id") == ["the", "\u00a0", ". . ."]
    assert dataset.vectors.tolist() == [[1, 2], [3, 4], [5, 6]]
    assert findings(dataset) == {"repeated_tokens": 1}
    assert dataset.queries("all").table["exclude"].to_pylist() == [[". . ."], ["the"], ["\u00a0"]]


@pytest.mark.parametrize("between", [b"", b"\n"])
def test_binary_word_vectors_read_with_or_without_line_breaks(load, tmp_path, between):
    records = [f"é{number} ".encode() + row.tobytes() + between for number, row in enumerate(VECTORS)]
    (tmp_path / "w.bin.gz").write_bytes(gzip.compress(b"12 4\n" + b"".join(records)))
    dataset = load(tmp_path / "w.bin.gz")
    assert column(dataset, "id") == [f"é{number}" for number in range(12)]
    assert np.array_equal(dataset.vectors, VECTORS)


@pytest.mark.parametrize("name", ["f8.npy", "list.parquet"])
def test_a_shard_that_the_shell_left_as_the_source_is_refused(load_corpus, tmp_path, name):
    first = written(tmp_path, name).rename(tmp_path / f"first-{name}")
    with refused("put the glob in quotes"):
        load_corpus(first, source=written(tmp_path, name))


def test_one_file_of_ids_beside_shards_out_of_alphabetical_order_is_noted(load_corpus, tmp_path):
    np.save(tmp_path / "part-2.npy", VECTORS[:1])
    np.save(tmp_path / "part-10.npy", VECTORS[1:2])
    (tmp_path / "ids.csv").write_text("doc_id\na\na\n")
    dataset = load_corpus(tmp_path / "part-*", corpus_ids=tmp_path / "ids.csv")
    assert (findings(dataset), column(dataset, "doc_id")) == ({"shard_order": 1}, ["a", "a"])
