"""The commands, as a user types them."""

import os
import pkgutil
import re
import socket
from pathlib import Path

import pytest

from recallbench.cli.dispatch import COMMANDS
from tests.runner.fixtures import problems_but_lateness, running, small_dataset
from tests.scoring.runs import line_dataset, make_run, request
from tests.support import ROOT, public_data, recallbench, recallbench_json

PATIENT = ("--warmup", 0, "--deadline", "1m")


def measured(*arguments, **options):
    """The scores of a run that may be invalid only because a busy machine made the generator late."""
    result = recallbench_json(*arguments, code=(0, 3), **options)
    assert not problems_but_lateness(result["problems"])
    return result


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return small_dataset(tmp_path_factory.mktemp("cli") / "data").path


def test_scifact_gives_the_published_ndcg_and_all_three_losses(tmp_path):
    source, vectors = public_data("scifact"), public_data("scifact-minilm")
    files = ("--corpus", vectors / "corpus.npy", "--queries", vectors / "queries.npy")
    recallbench("import", source, *files, "--metric", "cosine", "--out", "scifact", cwd=tmp_path)

    flat = measured("run", "scifact", "--backend", "faiss:Flat", "--split", "test", *PATIENT, cwd=tmp_path)
    assert flat["measures"]["nDCG@10"]["value"] == pytest.approx(0.64508, abs=5e-6)
    assert flat["exact_measures"]["nDCG@10"]["value"] == pytest.approx(0.64508, abs=5e-6)
    assert flat["requests"] == {"scheduled": 300, "ok": 300, "timeout": 0, "error": 0, "dropped": 0, "lost": 0}

    load = ("--rate", 300, "--duration", "0.5s", "--warmup", "0.2s", "--deadline", "1s", "--out", "hnsw")
    index = ("--backend", "faiss:HNSW32", "--param", "efSearch=16", "--split", "test")
    recallbench("run", "scifact", *index, *load, cwd=tmp_path, code=(0, 3))
    summary = recallbench("score", "hnsw", cwd=tmp_path, code=(0, 3)).stdout
    for phrase in ("exact search", "unloaded", "delivered", "Latency", "--split all", "measurement 2 on the test"):
        assert phrase in summary

    recallbench("score", flat["path"], "--export-trec", "flat.trec", cwd=tmp_path, code=(0, 3))
    again = recallbench_json("score", "--results", "flat.trec", "--judgments", source / "qrels/test.tsv", cwd=tmp_path)
    assert again["measures"]["nDCG@10"]["value"] == pytest.approx(0.64508, abs=5e-6)


def test_a_served_backend_is_measured_as_a_target(data, tmp_path):
    with running("serve", "faiss:Flat", "--data", data, "--listen", "127.0.0.1:0") as server:
        address = server.stdout.readline().strip()
        result = measured("run", data, "--target", address, *PATIENT, "--require", "ann_recall@10>=0.9", cwd=tmp_path)
        server.terminate()
        assert server.wait(20) == 0
    assert (result["transport"], result["measures"]["ann_recall@10"]["value"]) == ("unary", 1)
    assert [goal["met"] for goal in result["goals"]] == [True]


def test_goals_set_the_exit_code(tmp_path):
    run = make_run(tmp_path, line_dataset(tmp_path, queries=100), [request(row, list(range(10))) for row in range(100)])
    recallbench("score", run.path, "--require", "ann_recall@10>=0.9")
    assert "too few queries" in recallbench("score", run.path, "--require", "ann_recall@10>=0.999", code=1).stdout


@pytest.mark.alone
def test_the_demo_shows_each_loss(tmp_path):
    result = measured("demo", "--out", tmp_path / "demo")
    exact, unloaded, delivered = (result[key]["nDCG@10"] for key in ("exact_measures", "unloaded_measures", "measures"))
    assert 1 > exact["high"] > exact["low"] > unloaded["high"]
    assert unloaded["value"] > delivered["value"] + 0.02 > 0.02
    assert result["requests"]["timeout"] > 0
    assert "Where quality is lost" in Path(result["report"]).read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "either --backend"),
        (["--backend", "fais:Flat"], "Did you mean 'faiss'"),
        (["--backend", "faiss:HNSW8", "--param", "efsearch_=3"], "efSearch"),
        (["--backend", "null", "--duration", "5s"], "--duration applies only with --rate"),
        (["--backend", "null", "--rate", "10", "--concurrency", "2"], "only one of"),
        (["--backend", "null", "--rate", "fast"], "--rate"),
        (["--backend", "null", "--deadline", "5"], "--deadline: '5' is not a duration"),
        (["--backend", "null", "--measure", "ann_recall@20"], "k is 10"),
        (["--backend", "null", "--filter", "prize < 5"], "Error: Filter 'prize < 5'"),
        (["--backend", "null", "--tls"], "--tls applies only with --target"),
    ],
)
def test_bad_flags_get_one_message_and_leave_nothing(data, tmp_path, flags, cause):
    done = recallbench("run", data, *flags, cwd=tmp_path, code=2)
    assert cause in done.stderr.splitlines()[-1]
    assert not list(tmp_path.iterdir())


def test_a_dead_address_and_a_port_in_use_are_named(data, tmp_path):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{held.getsockname()[1]}"
        assert address in recallbench_json("run", data, "--target", address, cwd=tmp_path, code=3)["error"]
        held.listen()
        assert address in recallbench("serve", "null", "--listen", address, code=(2, 3)).stderr
    assert not list(tmp_path.iterdir())


def test_an_existing_folder_is_never_overwritten(data):
    assert "already exists" in recallbench("run", data, "--backend", "null", "--out", data, code=2).stderr


def test_the_version_is_the_changelog_s_newest():
    newest = re.search(r"^## (.+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert recallbench("--version").stdout == f"recallbench {newest}\n"


def test_help_lists_the_commands_and_imports_no_heavy_library():
    done = recallbench("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert set(COMMANDS) <= set(done.stdout.split())
    imported = set(done.stderr.split())
    assert "typer" in imported and not imported & {"numpy", "pyarrow", "pydantic", "grpc", "rich"}


def test_each_command_has_a_documented_python_function():
    page = (ROOT / "docs/commands.md").read_text()
    rows = re.findall(r"^\| \[`([a-z-]+)[^|]*\|[^|]*\|(.*)\|$", page, re.MULTILINE)
    assert {command for command, _ in rows} == set(COMMANDS)
    for _, cell in rows:
        names = re.findall(r"`([a-z_]+\.[A-Za-z_.]+)", cell)
        assert names and all(callable(pkgutil.resolve_name(f"recallbench.{name}")) for name in names)
