import gzip
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from recallbench.data import read_judgments, read_results, read_trace_table
from recallbench.data.formats import text
from recallbench.reference import Eligibility, exact_reference
from tests.data.samples import column, findings, query_column, refused, write_jsonl
from tests.support import public_data

CLEAN = """id,vector,price,used,brand,available_at
007,"[1,2,3,4]",9.5,true,NA,2024-03-31
9007199254740993,"[5,6,7,8]",,false,"a, b",2024-04-01T10:30:00Z
"""
SEMICOLONS = """id;vector;price;used;brand;available_at
007;[1,2,3,4];9,5;TRUE;NA;31.03.2024
9007199254740993;[5,6,7,8];NULL;FALSE;a, b;01.04.2024 10:30
"""
SAVED = {
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace("9,5", "9.50").replace(";", "\t"),
    "blank rows": CLEAN.replace("\n", "\n,,,,,\n\n"),
    "title": "sep=,\nCatalogue, March\n\n" + CLEAN,
    "header case": CLEAN.replace("id,vector", " ID , Vector").replace("available_at", "Available At"),
    "pandas index": "".join(f"{index},{line}" for index, line in zip(["", 0, 1], CLEAN.splitlines(True), strict=True)),
    "joined": CLEAN.replace("9007", CLEAN.splitlines(True)[0] + "9007"),
    "zones": CLEAN.replace("2024-04-01T10:30:00Z", "2024-04-01 12:30:00+02"),
}


@pytest.fixture
def save(tmp_path):
    def save(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def test_csv_cells_get_types_and_ids_keep_their_spelling(load_corpus, save):
    dataset = load_corpus(save(CLEAN))
    assert dataset.attributes(dataset.attribute_schema.names).to_pydict() == {
        "id": ["007", "9007199254740993"],
        "price": [9.5, None],
        "used": [True, False],
        "brand": ["NA", "a, b"],
        "available_at": [datetime(2024, 3, 31, tzinfo=UTC), datetime(2024, 4, 1, 10, 30, tzinfo=UTC)],
    }
    assert load_corpus(save(gzip.compress(CLEAN.encode()), "t.csv.gz")).hashes == dataset.hashes


@pytest.mark.parametrize("how", SAVED)
def test_csv_as_people_save_it_gives_the_same_dataset(load_corpus, save, monkeypatch, how):
    clean = load_corpus(save(CLEAN)).hashes
    assert load_corpus(save(SAVED[how])).hashes == clean
    monkeypatch.setattr(text, "_LINES_A_BATCH", 1)
    assert load_corpus(save(SAVED[how])).hashes == clean


def test_shards_saved_in_different_ways_give_one_table(load_corpus, save):
    first = save("id;vector;Unit Price;version\n1;[1 2 3 4];1,5;1,0\n", "a.csv")
    second = save("ID,vector,unit_price,version\n2,[5 6 7 8],1.200,2\n", "b.csv")
    dataset = load_corpus([first, second])
    assert (column(dataset, "Unit Price"), column(dataset, "version")) == ([1.5, 1.2], [1, 2])
    assert findings(dataset) == {}
    thousands = 'id,vector,unit_price,version\n2,[5 6 7 8],"1,200",2\n'
    assert column(load_corpus([first, save(thousands, "c.csv")]), "Unit Price") == ["1,5", "1,200"]
    with refused("d.csv, line 2: version is '2,000'"):
        load_corpus([first, save(thousands.replace(",2\n", ',"2,000"\n'), "d.csv")])


def test_like_names_in_one_file_stay_apart(load_corpus, save):
    dataset = load_corpus([save("vector,n\n1 2 3 4,1\n", "a.csv"), save("vector,N,n\n5 6 7 8,2,3\n", "b.csv")])
    assert (column(dataset, "n"), column(dataset, "N")) == ([1, 3], [None, 2])


def test_a_column_that_a_shard_lacks_is_shown(load_corpus, save):
    shards = save("vector,available_at\n1 2 3 4,2024-01-01\n", "a.csv"), save("vector,made\n5 6 7 8,x\n", "b.csv")
    assert [finding.message for finding in load_corpus(shards).manifest.findings[:2]] == [
        "Column 'available_at' is in a.csv but not in b.csv. It is null in those rows.",
        "Column 'made' is in b.csv but not in a.csv. It is null in those rows.",
    ]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["1/31/2024", "3/13/2023", "TBD"], ": table.csv, line 4 has 'TBD'."),
        ([""] * 150 + ["Jan 5, 2024", "Feb 6, 2023", "TBD"], ": table.csv, line 154 has 'TBD'."),
        (["13/02/2024", "02/13/2024"], "no one order of day, month and four-digit year fits them all."),
        (["1/31/24", "3/13/23"], "no one order of day, month and four-digit year fits them all."),
    ],
)
def test_dates_that_stay_text_are_shown_and_cannot_be_ordered(load_corpus, save, cells, cause):
    dataset = load_corpus(save("vector,x\n" + "".join(f'{row} 2 3 4,"{cell}"\n' for row, cell in enumerate(cells))))
    assert any(finding.message.endswith(cause) for finding in dataset.manifest.findings)
    queries = dataset.queries("all")
    assert set(Eligibility(dataset, queries.where(f"x = '{cells[-1]}'")).populations) == {1}
    with refused("order of 'x', which holds dates as text"):
        exact_reference(dataset, queries.where("x IS NULL OR x BETWEEN '2024-01-01' AND '2025-01-01'"), 1)


def test_codes_are_not_taken_for_dates(load_corpus, save):
    dataset = load_corpus(save("id,vector,x\n1,1 2 3 4,123-456-7890\n2,5 6 7 8,1.2.10\n"))
    assert findings(dataset) == {}
    assert set(Eligibility(dataset, dataset.queries("all").where("x > '12'")).populations) == {1}


@pytest.mark.parametrize("clock", ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"])
@pytest.mark.parametrize("day", ["%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%b-%Y", "%B %d, %Y"])
def test_one_late_date_settles_the_spelling_of_a_whole_column(load_corpus, save, monkeypatch, day, clock):
    monkeypatch.setattr(text, "_LINES_A_BATCH", 3)
    seconds = np.random.default_rng(0).integers(0, 12 * 86_400, 9).tolist()
    times = [datetime(1969, 2, 1) + timedelta(seconds=each) for each in seconds] + [datetime(2024, 2, 29, 0, 5)]
    cells = [""] * 4 + [time.strftime(day + clock) for time in times]
    rows = "".join(f'{number} 2 3 4,"{cell}"\n' for number, cell in enumerate(cells))
    expected = [datetime.strptime(cell, day + clock).replace(tzinfo=UTC) if cell else None for cell in cells]
    assert column(load_corpus(save("vector,x\n" + rows)), "x") == expected


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["02134", "10001"], ["02134", "10001"]),
        (["1", "NA"], [1, None]),
        (["1", "2.5e1"], [1.0, 25.0]),
        (["1" * 25, "2"], ["1" * 25, "2"]),
        (['[""a"", ""b""]', "[]"], [["a", "b"], []]),
        (["['a', 'b']", "['c' 'd']"], [["a", "b"], ["c", "d"]]),
        (["['a' 'b'\n 'c']", "['a', ' ', 'b']"], [["a", "b", "c"], ["a", " ", "b"]]),
        (["[ 1 -2 30]", "[np.int64(4), np.int64(5)]"], [[1, -2, 30], [4, 5]]),
        (["{'a', 'b'}", "[np.str_('c')]"], [["a", "b"], ["c"]]),
        (["{'a': 1}", "[1 2 ... 9]"], ["{'a': 1}", "[1 2 ... 9]"]),
        (["{a,b}", ""], [["a", "b"], None]),
        (["{1,2}", "{}"], [[1, 2], []]),
        (["[draft]", "[old]"], ["[draft]", "[old]"]),
        (["31/03/2024", "03/31/2024"], ["31/03/2024", "03/31/2024"]),
        (["31/03/2024", "31/03/2024 24:00"], ["31/03/2024", "31/03/2024 24:00"]),
    ],
)
def test_a_csv_column_takes_a_type_only_if_every_cell_has_it(load_corpus, save, cells, values):
    rows = "".join(f'{number} 2 3 4,"{cell}"\n' for number, cell in enumerate(cells))
    assert column(load_corpus(save("vector,x\n" + rows)), "x") == values


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("\n9007", "\n\n\n9007").replace("6,7", "6,x"), "table.csv, line 5: the vector holds 'x'"),
        (CLEAN + "Total: 2\n", "line 4: the row has 1 cells"),
        (CLEAN.replace('"[1,2,3,4]"', "[1,2,3,4]"), "line 2: the row has 9 cells"),
        (CLEAN.replace('"a, b"', '"a, b'), "line 3: the quotes do not match"),
        (CLEAN.replace("used", "price"), "two columns named 'price'"),
        (CLEAN.replace("2024-03-31", "soon"), "line 2: available_at is 'soon'"),
        (
            SEMICOLONS.replace("31.03.2024", "02/03/2024").replace("01.04.", "01/04/"),
            "line 2: .*day/month or month/day",
        ),
        (SEMICOLONS.replace("9,5", "1,250"), "price.*'1,250'.*decimal"),
        (SEMICOLONS.replace("9,5", "1.200"), "line 2: price is '1.200'.*thousands"),
        (SEMICOLONS.replace("NULL", "1.200"), "line 3: price is '1.200'.*thousands"),
        (CLEAN + "Total,,9.5,,,\n", "line 4: the last row looks like a total"),
        (CLEAN.replace("9007199254740993", "9.0072E+15"), "line 3: id '9.0072E\\+15'.*spreadsheet"),
        (CLEAN.replace("NA", "é").encode("cp1252"), "table.csv is not UTF-8.*Windows-1252"),
        (CLEAN.encode("utf-16"), "table.csv is not UTF-8.*UTF-16"),
        (CLEAN.replace("vector", "v"), "no 'vector' column.*--column vector=NAME"),
        ("1,2,3,4\n", "has no header"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_an_unclear_csv_is_refused_with_its_cause(load_corpus, save, content, message):
    with refused(message):
        load_corpus(save(content))


def test_the_cell_that_keeps_a_column_from_being_numbers_is_shown(load_corpus, save):
    dataset = load_corpus(save('id,vector,n\n1,1 2 3 4,3\n2,5 6 7 8,"1,200"\n'))
    assert column(dataset, "n") == ["3", "1,200"]
    assert "table.csv, line 3 has '1,200'" in dataset.manifest.findings[0].message


def test_columns_are_mapped_by_name_or_one_for_each_dimension(load_corpus, save):
    corpus = save("id,SKU,d0,d1,d2,d3,version\n1,a,1,2,3,4,beta\n1,b,5,6,7,8,rc\n")
    queries = save("SKU,user,d0,d1,d2,d3\nq,u1,1,1,1,1\n", "q.csv")
    columns = {"id": "sku", "vector": "d?", "release": "version", "queries.group": "user"}
    dataset = load_corpus(corpus, queries=queries, columns=columns)
    assert dataset.vectors.tolist() == [[1, 2, 3, 4], [5, 6, 7, 8]]
    expected = {"id": ["a", "b"], "source_id": [1, 1], "release": ["beta", "rc"]}
    assert dataset.attributes(dataset.attribute_schema.names).to_pydict() == expected
    assert (query_column(dataset, "id"), query_column(dataset, "group")) == (["q"], ["u1"])
    with refused("--column weight=usr matches nothing.*Did you mean 'user'"):
        load_corpus(corpus, queries=queries, columns=columns | {"weight": "usr"})


@pytest.mark.parametrize("lines_a_batch", [1, 100])
def test_json_types_do_not_depend_on_where_batches_end(load_corpus, tmp_path, monkeypatch, lines_a_batch):
    monkeypatch.setattr(text, "_LINES_A_BATCH", lines_a_batch)
    records = [
        {"id": 2**70, "vector": [1, 2, 3, 4], "n": 1, "mix": 5, "tags": "a", "zip": "12", "meta": {"at": "2024-01-02"}},
        {"id": 1, "vector": [1.5, 2, 3, 4], "n": 2.5, "mix": "x", "tags": ["b", "c"], "zip": "13", "extra": True},
    ]
    dataset = load_corpus(write_jsonl(tmp_path / "c.jsonl", records))
    assert dataset.attributes(dataset.attribute_schema.names).to_pydict() == {
        "id": [str(2**70), "1"],
        "n": [1.0, 2.5],
        "mix": ["5", "x"],
        "tags": [["a"], ["b", "c"]],
        "zip": ["12", "13"],
        "meta.at": [datetime(2024, 1, 2, tzinfo=UTC), None],
        "extra": [None, True],
    }
    assert findings(dataset) == {"mixed_types": 1}


def test_queries_in_csv_carry_filters_exclusions_and_times(load_corpus, save):
    queries = """id,vector,filter,exclude,time,weight
a,1 2 3 4,"brand = 'a, b'","[""007""]",2024-04-01 00:00,2
b,,,007,,0.5
"""
    dataset = load_corpus(save(CLEAN), queries=save(queries, "q.csv"))
    assert query_column(dataset, "exclude") == [["007"], ["007"]]
    assert query_column(dataset, "filter") == ["brand = 'a, b'", None]
    assert query_column(dataset, "time") == [datetime(2024, 4, 1, tzinfo=UTC), None]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("qrels", "# query, doc, relevance\n1 0 007 2\r\n\n1\tQ0  d#2 -1"),
        ("q.tsv", "query-id\tcorpus-id\tscore\r\n1\t007\t2\r\n1\td#2\t-1\r\n"),
        ("q.csv", "Judged in March\nQuery ID;Doc ID;Relevance\n1;007;2,0\n1;d#2;-1\n"),
        ("q.csv", "question_id,product_id,label\n1,007,2\n1,d#2,-1\n"),
        ("q.txt", "query_id iteration doc_id relevance\n1 0 007 2\n1 0 d#2 -1\n"),
        ("q.jsonl", '{"qid": 1, "docid": "007", "rel": 2}\n{"qid": "1", "docid": "d#2", "rel": -1}'),
    ],
)
def test_judgments_read_the_same_from_every_format(save, name, content):
    expected = {"query_id": ["1", "1"], "doc_id": ["007", "d#2"], "grade": [2, -1]}
    assert read_judgments(save(content, name)).to_pydict() == expected


def test_a_trec_run_is_ordered_by_score_then_by_id_descending_and_never_by_rank(save):
    run = "q Q0 10 1 1.0 t\nq Q0 9 2 1 t junk\np Q0 z 1 -3 t\nq Q0 a 3 2e0 t\nq Q0 0 4 1.00000001 t\n"
    assert read_results(save(run, "run.txt")).to_pydict() == {
        "query_id": ["p", "q"],
        "ids": [["z"], ["a", "9", "10", "0"]],
    }


@pytest.mark.parametrize("name", ["qrels.test", "qrels.rel_level"])
def test_nist_s_qrels_read_as_pytrec_eval_reads_them(name):
    path = public_data("trec_eval") / name
    with path.open() as file:
        theirs = pytest.importorskip("pytrec_eval").parse_qrel(file)
    ours = {(row["query_id"], row["doc_id"]): row["grade"] for row in read_judgments(path).to_pylist()}
    assert ours == {(query, document): grade for query in theirs for document, grade in theirs[query].items()}


def test_nist_s_files_with_comments_and_trailing_words_are_read_whole():
    folder = public_data("trec_eval")
    judgments = read_judgments(folder / "qrels.test.with-comments")
    assert len(judgments) == 3681
    assert "CR#93E-1860" in judgments["doc_id"].to_pylist()
    assert [len(ids) for ids in read_results(folder / "results.trunc")["ids"].to_pylist()] == [500, 84]


def test_results_in_a_table_keep_their_order_versions_and_status(save):
    content = 'query_id,ids,versions,status\n1,"[9, 2, 9]","[1, 2, 1]",OK\n2,,,timeout\n'
    expected = {"query_id": ["1", "2"], "ids": [["9", "2", "9"], []], "versions": [[1, 2, 1], None]}
    assert read_results(save(content)).to_pydict() == expected | {"status": ["ok", "timeout"]}
    assert read_results(save("qid,docid,rank,score\n1,a,2,0.9\n1,b,1,0.1\n"))["ids"].to_pylist() == [["b", "a"]]


@pytest.mark.parametrize(
    ("read", "content", "message"),
    [
        (read_judgments, "1 0 a 1\n1 Q0 a 1 0.5 tag\n", "line 2: expected TREC's"),
        (read_judgments, "1 0 a 1\n1 0 b high\n", "line 2: grade is 'high'"),
        (read_judgments, "query_id,doc_id,stars\n1,a,0\n", "no 'grade' column"),
        (read_results, "1 Q0 a 1 NaN tag\n", "line 1: score is empty or not a number"),
        (read_results, "query_id,ids\n1,[1]\n1,[2]\n", "line 3: query '1' was answered at"),
        (read_results, "query_id,ids\n1,a b\n", "could be one id or several"),
        (read_results, "query_id,ids,status\n1,[1],fine\n", "line 2: status is 'fine'"),
        (read_results, 'query_id,ids,versions\n1,"[1,2]",[1]\n', "2 ids but 1 versions"),
        (read_results, "qid,docid,rank,status\n1,a,1,ok\n1,b,2,error\n", "line 3: the query has another status"),
        (read_results, "qid,docid,rank\n1,a,1\n1,,2\n", "line 3: doc_id is empty"),
        (read_trace_table, "time,query_id\n1,a\n,b\n", "line 3: time is empty"),
    ],
)
def test_unclear_judgments_results_and_traces_are_refused(save, read, content, message):
    with refused(message):
        read(save(content))


@pytest.mark.parametrize(
    "times", [("11.5", "10"), ("2024-01-01 00:00:01.5", "2024-01-01"), ("2024-01-01", "2023-12-31T23:59:58.5")]
)
def test_a_trace_gives_seconds_after_its_earliest_row(save, times):
    seconds, ids = read_trace_table(save(f"Timestamp,query_id\n{times[0]},007\n{times[1]},8\n"))
    assert (seconds.tolist(), ids.to_pylist()) == ([1.5, 0], ["007", "8"])


def test_results_with_a_row_for_each_document_keep_their_versions_and_status(save):
    content = "qid,docid,distance,version,status\n1,a,0.9,3,\n1,b,0.1,4,ok\n2,a,0.5,3,timeout\n3,,,,error\n"
    assert read_results(save(content)).to_pydict() == {
        "query_id": ["1", "2", "3"],
        "ids": [["b", "a"], ["a"], []],
        "versions": [[4, 3], [3], []],
        "status": ["ok", "timeout", "error"],
    }


def test_scores_order_the_documents_of_one_rank(save):
    assert read_results(save("qid,docid,rank,score\n1,a,0,0.9\n1,b,0,0.1\n"))["ids"].to_pylist() == [["a", "b"]]


def test_a_mark_is_decimal_where_other_numbers_show_it(load_corpus, save):
    assert column(load_corpus(save(SEMICOLONS.replace("NULL", "1,250"))), "price") == [9.5, 1.25]


@pytest.mark.parametrize(("prefix", "columns"), [("dim_", None), ("", None), ("z", {"vector": "z*"})])
def test_a_column_for_each_dimension_is_joined_by_number(load, save, prefix, columns):
    numbers = sorted(map(str, range(12)))
    path = save(f"id,{','.join(prefix + number for number in numbers)}\na,{','.join(numbers)}\n")
    dataset = load(corpus=path, queries=path, columns=columns)
    assert dataset.vectors.tolist() == dataset.queries("all").vectors.tolist() == [list(range(12))]
    assert dataset.attribute_schema.names == ["id"]


def test_judgments_may_name_documents_as_the_corpus_does(load_corpus, save):
    judgments = save("qid,article,grade\n0,007,2\n", "j.csv")
    dataset = load_corpus(save(CLEAN.replace("id,", "article,")), judgments=judgments, columns={"id": "article"})
    assert dataset.judgments.to_pylist() == [{"query_id": 0, "doc_id": "007", "grade": 2}]


def test_filters_and_exclusions_are_never_taken_for_slices_or_for_sql_nulls(load_corpus, save, tmp_path):
    queries = save(
        "vector,Filters,exclude_ids,split\n1 2 3 4,NULL,{'007'},dev\n5 6 7 8,used = 'yes',NULL,NA\n", "q.csv"
    )
    dataset = load_corpus(save(CLEAN), queries=queries)
    assert query_column(dataset, "filter") == [None, "used = 'yes'"]
    assert query_column(dataset, "exclude") == [["007"], None]
    assert query_column(dataset, "split") == ["validation", None]
    objects = write_jsonl(tmp_path / "q.jsonl", [{"vector": [1, 2, 3, 4], "filter": {"brand": "NA"}}])
    with refused("q.jsonl has filters as objects"):
        load_corpus(save(CLEAN), queries=objects)


@pytest.mark.parametrize(
    "columns",
    [
        {"query_id": "search", "id": "code"},
        {"queries.id": "search", "corpus.id": "code", "doc_id": "code"},
        {"query_id": "search", "doc_id": "code", "id": "code"},
    ],
)
def test_an_id_column_is_named_once_for_every_file(load, tmp_path, columns):
    texts = {
        "corpus": 'code,vector\nb,"[1,2]"\na,"[3,4]"\n',
        "queries": 'search,vector\ns,"[1,1]"\n',
        "judgments": "search,code,clicks\ns,a,3\n",
    }
    files = {part: tmp_path / f"{part}.csv" for part in texts}
    for part, content in texts.items():
        files[part].write_text(content)
    with refused("'search,code,clicks'.*--column query_id=NAME --column doc_id=NAME --column grade=NAME"):
        load(**files)
    dataset = load(**files, columns=columns | {"grade": "clicks"})
    assert dataset.attributes(dataset.attribute_schema.names).to_pydict() == {"id": ["b", "a"]}
    assert dataset.judgments.to_pylist() == [{"query_id": "s", "doc_id": "a", "grade": 3}]
