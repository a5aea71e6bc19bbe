import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import pyarrow as pa
import pytest

from recallbench.adapters import make_backend
from recallbench.adapters.backend import Config, Query
from recallbench.adapters.client import answer_ids
from recallbench.adapters.params import parse_params
from recallbench.adapters.testing import serving
from recallbench.base.errors import BadInput, RunFailed
from recallbench.filters import parse_filter
from tests.backends.stores.corpus import Corpus, gaussian

SHELVES = pa.table({"shelf": np.arange(1500) % 20})
CORPUS = Corpus(gaussian(1500, 24), attributes=SHELVES)
QUERY = gaussian(1, 24, seed=1)[0]


@contextmanager
def loaded(postgres, backend, corpus=CORPUS, **build):
    with serving(backend, connect=postgres.url, build=build, threads=3) as client:
        corpus.feed(client)
        yield client


@pytest.fixture(scope="module")
def hnsw(postgres):
    with loaded(postgres, "pgvector:hnsw", m="6", ef_construction="16") as client:
        yield client


@pytest.mark.parametrize("metric", ["cosine", "ip", "l2"])
@pytest.mark.parametrize("spec", ["exact", "hnsw", "ivfflat"])
def test_every_index_ranks_by_every_metric(postgres, spec, metric):
    corpus = Corpus(gaussian(100, 8) * np.linspace(0.8, 1.2, 100, dtype=np.float32)[:, None], metric)
    with loaded(postgres, f"pgvector:{spec}", corpus) as client:
        assert corpus.recall(client, {"ef_search": "200"} if spec == "hnsw" else {}, queries=5) == 1
        assert ("Seq Scan" if spec == "exact" else "Index Scan") in client.stats().evidence["plan"]


def test_ef_search_caps_the_answer_until_an_iterative_scan_is_asked_for(hnsw):
    shelf = parse_filter("shelf = 3", SHELVES.schema)
    assert len(hnsw.search(QUERY, 100).int_ids) == 40
    assert len(hnsw.search(QUERY, 10, filter=shelf).int_ids) < 10
    iterative = {"iterative_scan": "strict_order"}
    assert len(hnsw.search(QUERY, 100, params=iterative).int_ids) == 100
    assert len(hnsw.search(QUERY, 10, filter=shelf, params=iterative).int_ids) == 10
    assert len(hnsw.search(QUERY, 100).int_ids) == 40


def test_each_request_gets_its_own_settings_on_whichever_connection(hnsw):
    def lengths(ef):
        return {len(hnsw.search(QUERY, 100, params={"ef_search": str(ef)}).int_ids) for _ in range(15)}

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lengths, (10, 20, 30, 50))) == [{10}, {20}, {30}, {50}]


def test_effort_changes_recall(postgres, hnsw):
    assert CORPUS.recall(hnsw, {"ef_search": "10"}) < 0.8 < 0.95 < CORPUS.recall(hnsw, {"ef_search": "400"})
    with loaded(postgres, "pgvector:ivfflat", lists="20") as client:
        assert CORPUS.recall(client, {}) < 0.6
        assert CORPUS.recall(client, {"probes": "20"}) == 1


def test_the_evidence_has_the_plans_the_settings_and_the_sizes(hnsw):
    hnsw.search(QUERY, 10, filter=parse_filter("shelf < 3", SHELVES.schema))
    stats = hnsw.stats({"ef_search": "77"})
    evidence = stats.evidence
    assert "USING hnsw (embedding vector_l2_ops) WITH (m='6', ef_construction='16')" in evidence["index"]
    assert "hnsw.ef_search=77" in evidence["settings"]
    assert evidence["reach"].startswith("77 rows")
    assert any("a0 < $2::int8: Limit > Index Scan" in text for text in evidence.values())
    assert stats.rows == 1500
    assert min(stats.memory_bytes["table"], stats.memory_bytes["index"]) > CORPUS.vectors.nbytes
    assert stats.total_memory_bytes == sum(stats.memory_bytes.values())
    assert hnsw.describe().backend_version.startswith("pgvector 0.")


def test_a_planner_that_skips_the_index_fails_the_proof(postgres):
    with loaded(postgres, "pgvector:hnsw", Corpus(gaussian(20, 4))) as client:
        with pytest.raises(RunFailed, match=r"does not use the hnsw index.*Seq Scan"):
            client.stats({"planner": "auto"})
        assert "Index Scan" in client.stats().evidence["plan"]


def test_the_latest_filters_are_explained_and_one_that_skips_the_index_is_called_out(postgres):
    with loaded(postgres, "pgvector:hnsw", m="4", ef_construction="8") as client:
        table = client.stats().evidence["collection"]
        postgres.sql(f"CREATE INDEX ON {table} (a0)")
        auto = {"planner": "auto", "ef_search": "10"}
        for tests in range(1, 10):
            client.search(QUERY, filter=parse_filter(" AND ".join(["shelf >= 0"] * tests), SHELVES.schema))
        assert "caution" not in client.stats(auto).evidence
        client.search(QUERY, filter=parse_filter("shelf IS NULL", SHELVES.schema))
        assert "does not use the hnsw index under some filters" in client.stats(auto).evidence["caution"]
        assert "caution" not in client.stats().evidence


def test_a_graph_that_outgrows_its_memory_is_reported(postgres):
    with loaded(postgres, "pgvector:hnsw", Corpus(gaussian(150, 2000)), maintenance_work_mem="1MB", m="2") as client:
        assert "maintenance_work_mem" in client.stats().evidence["build_notices"]


def test_wide_vectors_need_halfvec(postgres):
    corpus = Corpus(gaussian(20, 3072), "cosine")
    with pytest.raises(BadInput, match="type=halfvec"), loaded(postgres, "pgvector:hnsw", corpus):
        pass
    with loaded(postgres, "pgvector:hnsw", corpus, type="halfvec") as client:
        assert answer_ids(client.search(corpus.vectors[7], 1)) == [7]


def test_a_nul_is_refused_rather_than_cutting_the_text_short(postgres):
    names = pa.table({"name": ["a", "b"]})
    with loaded(postgres, "pgvector:exact", Corpus(gaussian(2, 4), attributes=names)) as client:
        filter = parse_filter("name = 'a'", names.schema)
        filter.comparison.value.text = "a\0b"
        with pytest.raises(BadInput, match="NUL"):
            client.search(gaussian(1, 4)[0], filter=filter)
    with (
        pytest.raises(BadInput, match=r"0x00|NUL"),
        loaded(postgres, "pgvector:exact", Corpus(gaussian(2, 4), attributes=pa.table({"name": ["a\0", ""]}))),
    ):
        pass


def test_prepared_statements_are_bounded(postgres):
    with loaded(postgres, "pgvector:exact", Corpus(gaussian(300, 2))) as client:
        assert all(len(client.search([1, 0], k).int_ids) == k for k in [*range(1, 280), 1])


@pytest.fixture(scope="module")
def shop(postgres):
    """Someone's own database, with pgvector in a schema that is not on the search path."""
    import psycopg

    postgres.sql("CREATE DATABASE shop")
    postgres.sql("ALTER DATABASE shop SET hnsw.ef_search = 25")
    url = postgres.url.removesuffix("postgres") + "shop"
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("""
            CREATE SCHEMA ext; CREATE EXTENSION vector SCHEMA ext; CREATE SCHEMA "My shop";
            CREATE COLLATION folded (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
            CREATE TABLE "My shop"."it""ems%s" (
                "S""KU" uuid PRIMARY KEY, "emb'edding" ext.vector(24), id int, brand varchar COLLATE folded,
                price real, day date, tags text[], revision int NOT NULL DEFAULT 4, extra jsonb)
        """)
        with connection.cursor().copy(f"COPY {ITEMS} FROM STDIN") as copy:
            for row, vector in enumerate([*CORPUS.vectors.tolist(), None]):
                extras = ["aBb"[row % 3], [0.1, "NaN", 2][row % 3], f"2024-01-0{row % 3 + 1}", ["x", None], 4, None]
                copy.write_row([SKUS[row], vector and str(vector), row // 3, *extras])
        connection.execute(f"""CREATE INDEX ON {ITEMS} USING hnsw ("emb'edding" ext.vector_l2_ops) WITH (m = 6)""")
        connection.execute("VACUUM ANALYZE")
        yield url, connection


ITEMS = '"My shop"."it""ems%s"'
SKUS = [str(uuid.UUID(int=row)) for row in range(1501)]
OWN_COLUMNS = {"table": ITEMS, "id": 'S"KU'}


def attached(shop, backend="pgvector", **build):
    return serving(backend, connect=shop[0], build={**OWN_COLUMNS, **build}, threads=2)


def test_attaching_finds_the_index_and_keeps_the_databases_own_settings(shop):
    with attached(shop, version="revision") as client:
        described = client.describe()
        assert (described.backend, described.dimension, described.rows) == ("pgvector:hnsw", 24, 1500)
        assert (described.search_params["ef_search"], described.search_params["planner"]) == ("25", "auto")
        assert len(client.search(CORPUS.vectors[5], 100, exclude=[SKUS[6]]).string_ids) in (24, 25, 100)
        # pgvector's graphs are random: a narrow search may miss, and an outlying row may be out of reach.
        central = np.linalg.norm(CORPUS.vectors, axis=1).argmin()
        answer = client.search(CORPUS.vectors[central], 1, params={"ef_search": "1000"})
        assert (answer.string_ids[0], answer.versions[0]) == (SKUS[central], 4)
        assert "USING hnsw" in client.stats().evidence["index"]


@pytest.mark.parametrize(
    ("text", "remainders"),
    [
        ("brand = 'b'", {2}),
        ("brand < 'a'", {1}),
        ("brand IN ('A', 'B')", {1}),
        ("price = 0.1", {0}),
        ("price > 1", {2}),
        ("price IS NULL", {1}),
        ("day > '2024-01-02'", {2}),
        ("NOT 'y' = ANY(tags)", {0, 1, 2}),
        ("id <> 'not a uuid'", {0, 1, 2}),
        (f"id IN ('{SKUS[1]}')", None),
    ],
)
def test_filters_on_users_columns_mean_what_they_mean_in_a_dataset(shop, text, remainders):
    with attached(shop, "pgvector:exact") as client:
        schema = pa.ipc.read_schema(pa.py_buffer(client.describe().attribute_schema))
        found = answer_ids(client.search(QUERY, 2000, filter=parse_filter(text, schema)))
    assert sorted(found) == ([SKUS[row] for row in range(1500) if row % 3 in remainders] if remainders else [SKUS[1]])


def test_a_filter_that_constraints_rule_out_does_not_fail_the_proof(shop):
    with attached(shop) as client:
        nothing = parse_filter("revision IS NULL", pa.schema({"revision": pa.int64()}))
        assert answer_ids(client.search(QUERY, filter=nothing)) == []
        assert "Scan" not in client.stats({"planner": "index"}).evidence["filtered_plan_1"]


def test_an_index_of_other_vectors_than_the_columns_is_not_taken_for_its_index(shop):
    shop[1].execute("""
        CREATE TABLE scaled AS SELECT 1 AS id, '[3,4]'::ext.vector(2) AS v;
        CREATE INDEX ON scaled USING hnsw ((ext.l2_normalize(v)::ext.vector(2)) ext.vector_ip_ops)
    """)
    with pytest.raises(BadInput, match=r"ranks .*l2_normalize"), attached(shop, table="scaled", id="id"):
        pass


def test_a_partial_index_is_measured_on_its_own_rows_once_it_is_named(shop):
    shop[1].execute("""
        CREATE TABLE listed AS SELECT n AS id, ARRAY[n, 0]::ext.vector(2) AS v,
            (ARRAY['on sale', 'gone', 'new'])[n % 3 + 1] AS state FROM generate_series(1, 9) AS n;
        CREATE INDEX live ON listed USING hnsw (v ext.vector_l2_ops) WHERE state LIKE '%sale' OR state = 'new'
    """)
    with pytest.raises(BadInput, match="--build partial=live"), attached(shop, table="listed", id="id"):
        pass
    with pytest.raises(BadInput, match="live"), attached(shop, table="listed", id="id", partial="lave"):
        pass
    for spec, params in (("pgvector", {"planner": "index"}), ("pgvector:exact", {})):
        with attached(shop, spec, table="listed", id="id", partial="live") as client:
            assert client.describe().rows == 6
            assert answer_ids(client.search([0, 0], params=params, exclude=[3])) == [2, 5, 6, 8, 9]
            assert ("using live" in client.stats(params).evidence["plan"]) == bool(params)


def test_a_named_partial_index_is_the_one_that_is_weighed_and_proved(shop):
    shop[1].execute("""
        CREATE TABLE halves AS SELECT n AS id, ARRAY[n, 0]::ext.vector(2) AS v FROM generate_series(1, 900) AS n;
        CREATE INDEX low ON halves USING hnsw (v ext.vector_l2_ops) WHERE id <= 9;
        CREATE INDEX high ON halves USING hnsw (v ext.vector_l2_ops) WHERE id > 9
    """)
    [sizes] = shop[1].execute("SELECT pg_table_size('low'), pg_table_size('high')").fetchall()
    with attached(shop, table="halves", id="id", partial="low") as client:
        memory = client.stats({"planner": "index"}).memory_bytes
        assert (memory["index"], memory["other_indexes"]) == sizes
        shop[1].execute("CREATE INDEX whole ON halves USING hnsw (v ext.vector_l2_ops); DROP INDEX low")
        with pytest.raises(RunFailed, match=r"not use the named hnsw index.*using whole"):
            client.stats({"planner": "index"})


def test_a_filter_that_another_index_serves_is_called_out_and_an_empty_index_is_named(shop):
    shop[1].execute("""
        CREATE TABLE both_ways AS SELECT n AS id, ARRAY[n, 0]::ext.vector(2) AS v FROM generate_series(1, 900) AS n;
        CREATE INDEX every ON both_ways USING hnsw (v ext.vector_l2_ops) WITH (m = 32);
        CREATE INDEX early ON both_ways USING hnsw (v ext.vector_l2_ops) WITH (m = 4) WHERE id <= 300;
        CREATE INDEX vacant ON both_ways USING hnsw (v ext.vector_l2_ops) WHERE id < 0;
        ANALYZE both_ways
    """)
    schema, params = pa.schema({"id": pa.int64()}), {"planner": "auto", "ef_search": "10"}
    with attached(shop, table="both_ways", id="id") as client:
        client.search([0, 0], filter=parse_filter("id > 5", schema))
        assert "caution" not in client.stats(params).evidence
        client.search([0, 0], filter=parse_filter("id <= 300", schema))
        evidence = client.stats(params).evidence
        assert "INDEX every" in evidence["index"] and "INDEX early" in evidence["caution"], dict(evidence)
    with (
        pytest.raises(BadInput, match=r"partial index, where \(id < 0\)"),
        attached(shop, table="both_ways", id="id", partial="vacant"),
    ):
        pass


def test_an_index_that_leaves_out_only_null_vectors_is_of_the_whole_table(shop):
    shop[1].execute("""
        CREATE TABLE sparse AS SELECT 1 AS id, '[3,4]'::ext.vector(2) AS v UNION ALL SELECT 2, NULL::ext.vector(2);
        CREATE INDEX filled ON sparse USING hnsw (v ext.vector_l2_ops) WHERE v IS NOT NULL
    """)
    with attached(shop, table="sparse", id="id") as client:
        assert "using filled" in client.stats({"planner": "index"}).evidence["plan"]


def test_rows_that_share_an_id_are_chunks(shop):
    with attached(shop, "pgvector:exact", id="id") as client:
        chunked = Corpus(CORPUS.vectors, ids=[row // 3 for row in range(1500)])
        assert answer_ids(client.search(QUERY, 50)) == chunked.nearest(QUERY, 50)


def test_an_existing_table_is_never_altered(shop):
    state = f"""SELECT (SELECT md5(string_agg(xmin::text || t::text, '')) FROM {ITEMS} t),
                       (SELECT md5(string_agg(xmin::text || relname, '' ORDER BY oid)) FROM pg_class)"""
    before = shop[1].execute(state).fetchall()
    with attached(shop) as client:
        client.search(QUERY)
        client.stats()
        for change in (lambda: client.delete(SKUS[0]), lambda: CORPUS.feed(client)):
            with pytest.raises(BadInput):
                change()
    assert shop[1].execute(state).fetchall() == before


def test_postgresql_itself_refuses_a_write_that_a_search_would_cause(shop):
    shop[1].execute(f"""
        CREATE TABLE touched (at int);
        CREATE FUNCTION touch() RETURNS bool LANGUAGE sql AS 'INSERT INTO touched VALUES (1) RETURNING true';
        CREATE VIEW touching AS SELECT * FROM {ITEMS} WHERE touch()
    """)
    with pytest.raises(RunFailed, match="read-only"), attached(shop, "pgvector:exact", table="touching", metric="l2"):
        pass
    assert shop[1].execute("SELECT count(*) FROM touched").fetchall() == [(0,)]


def test_a_partitioned_table_with_a_halfvec_expression_index(shop):
    shop[1].execute("""
        CREATE TABLE parts (id int, v ext.vector) PARTITION BY HASH (id);
        CREATE TABLE part0 PARTITION OF parts FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE part1 PARTITION OF parts FOR VALUES WITH (MODULUS 2, REMAINDER 1);
        INSERT INTO parts VALUES (1, '[1,0]'), (2, '[0,1]'), (3, '[-1,1]'), (4, '[0,0]');
        CREATE INDEX ON parts USING hnsw ((v::ext.halfvec(2)) ext.halfvec_cosine_ops)
    """)
    with attached(shop, table="parts", id="id") as client:
        stats = client.stats({"planner": "index"})
        assert "halfvec_cosine_ops" in stats.evidence["index"]
        assert stats.memory_bytes["index"] > 0
        # The zero vector is not in the user's index, and that loss is theirs to see.
        assert answer_ids(client.search([1, 0.1], params={"planner": "index"})) == [1, 2, 3]
        assert set(client.search([0, 0], params={"planner": "index"}).scores) == {1}
    with attached(shop, "pgvector:exact", table="parts", id="id") as client:
        assert answer_ids(client.search([1, 0.1])) == [1, 2, 4, 3]


@pytest.mark.parametrize(
    ("backend", "build", "message"),
    [
        ("pgvector", {"table": "x; DROP TABLE y"}, "Unknown table.*My shop"),
        ("pgvector", {"id": "sku"}, "Unknown id column 'sku'"),
        ("pgvector", {"vector": "brand"}, "of type varchar"),
        ("pgvector", {"version": "price"}, "must be an integer"),
        ("pgvector", {"metric": "cosine"}, "it has: hnsw for l2"),
        ("pgvector:ivfflat", {}, "it has: hnsw for l2"),
        ("pgvector", {"m": "8"}, "Unknown build parameter 'm'"),
    ],
)
def test_what_cannot_be_attached_is_refused_by_name(shop, backend, build, message):
    with pytest.raises(BadInput, match=message), attached(shop, backend, **build):
        pass


def test_postgresql_cancels_a_search_at_its_deadline_and_the_connection_lives_on(shop):
    with closing(make_backend("pgvector", Config(build=OWN_COLUMNS, connect=shop[0], threads=1))) as backend:
        backend.attach()
        query = Query(QUERY, 5, parse_params("search", backend.search_params, {}))
        assert len(backend.search(query._replace(timeout_s=60)).ids) == 5
        with shop[1].transaction():
            shop[1].execute(f"LOCK {ITEMS}")
            started = time.monotonic()
            with pytest.raises(TimeoutError, match="statement timeout"):
                backend.search(query._replace(timeout_s=0.1))
            assert time.monotonic() - started >= 0.1
        assert len(backend.search(query._replace(timeout_s=60)).ids) == 5
