"""Whatever is typed for a built-in backend gives a backend or a refusal. Making one connects to nothing."""

from contextlib import closing, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from recallbench.adapters import Config, make_backend
from recallbench.adapters.params import parse_params
from recallbench.adapters.redaction import Redactor
from recallbench.base.errors import BadInput
from tests.support import ROOT

pytestmark = pytest.mark.usefixtures("capped_memory")

# The library that each needs, and the scheme of its address.
BACKENDS = {
    "faiss": ("faiss", None),
    "hnswlib": ("hnswlib", None),
    "usearch": ("usearch", None),
    "lancedb": ("lancedb", None),
    "pgvector": ("psycopg", "postgresql"),
    "redis": ("redis", "redis"),
    "chroma": ("chromadb", "http"),
    "milvus": ("pymilvus", "http"),
    "qdrant": ("qdrant_client", "http"),
    f"http:{ROOT}/examples/http/vespa.toml": ("urllib3", "http"),
}
ODD = ["", " ", "\0", "\n", "☃", "\udcff", "x" * 5000, "9" * 5000, "-1", "0", "8", "nan", "1e999", str(2**31)]
SPEC_PARTS = ["HNSW", "IVF", "PQ", "Flat", "hnsw", "exact", "/", ",", ":", "(", "x", *ODD]
ADDRESS_PARTS = [*":/@?#&=%[]'\\,", "127.0.0.1", "[::1]", ":99999", "%00", "%ff", "?db=", "?port=", "host=", *ODD]


def texts(parts, most):
    return st.lists(st.sampled_from(parts), max_size=most).map("".join)


@pytest.fixture(scope="module", params=BACKENDS, ids=lambda name: name.partition(":")[0])
def backend(request):
    library, scheme = BACKENDS[request.param]
    pytest.importorskip(library)
    return request.param, scheme and f"{scheme}://127.0.0.1"


@given(texts(SPEC_PARTS, 4))
def test_any_spec(backend, spec):
    name = backend[0].partition(":")[0]
    with suppress(BadInput), closing(make_backend(f"{name}:{spec}", Config(connect=backend[1]))) as made:
        assert made.label.startswith(name)


@given(st.data())
def test_any_parameter_is_taken_at_its_value_or_refused(backend, data):
    name, connect = backend
    with closing(make_backend(name, Config(connect=connect))) as plain:
        build, search = (
            data.draw(st.dictionaries(st.sampled_from([*declared, "☃"]), texts(ODD, 2), max_size=2))
            for declared in (plain.build_params, plain.search_params)
        )
    with suppress(BadInput), closing(make_backend(name, Config(build=build, connect=connect))) as made:
        for typed, parsed in ((build, made.settings), (search, parse_params("search", made.search_params, search))):
            assert all(parsed[key] == text or parsed[key] == float(text) for key, text in typed.items())


@given(texts(ADDRESS_PARTS, 2), texts(ADDRESS_PARTS, 5))
def test_any_address_is_taken_or_refused_without_its_password(backend, before, after):
    name, plain = backend
    connect = f"{(plain or 'db://').partition('//')[0]}//me:hunter2{before}@{after}"
    try:
        make_backend(name, Config(connect=connect)).close()
    except BadInput as refusal:
        assert "hunter2" not in str(refusal)
    assert "hunter2" not in Redactor(connect)(connect)
