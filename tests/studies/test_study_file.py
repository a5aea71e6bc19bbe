from contextlib import ExitStack

import pytest

from recallbench.base.errors import BadInput
from recallbench.base.files import reserved
from recallbench.studies import study_folder
from recallbench.studies.builds import build_key
from recallbench.studies.study_file import read_study
from recallbench.studies.study_folder import claimed
from tests.scoring.runs import line_dataset


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "study.toml").write_text('data = "shop"\n' + text)
        return read_study(tmp_path / "study.toml")

    return read


def test_lists_and_tables_give_every_combination(read):
    study = read("""
        deadline = "50ms"
        objectives = ["R@5", "memory"]
        measure = ["P@1", "AP"]
        require = "p99<=5ms"
        [[load]]
        [[load]]
        rate = [100, 200.5]
        max-in-flight = 50
        deadline = "20ms"
        [[run]]
        backend = ["faiss:HNSW16", "faiss:HNSW32"]
        build.efConstruction = [40, 80]
        param = { efSearch = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17] }
        [[run]]
        backend = "faiss:Flat"
        deadline = "1s"
    """)
    settings = [one.settings for one in study.configurations]
    assert len(settings) == len({one.name for one in study.configurations}) == 3 * (2 * 2 * 17 + 1)
    assert len(set(map(build_key, settings))) == 5
    assert {(one.rate, one.deadline_s) for one in settings[:-3]} == {(None, 0.05), (100, 0.02), (200.5, 0.02)}
    assert {one.deadline_s for one in settings[-3:]} == {1}
    assert (settings[0].measure, settings[0].require) == (["P@1", "AP", "R@5"], ["p99<=5ms"])


def test_paths_are_relative_to_the_file(read, tmp_path):
    study = read('backend = ["mine.py:Mine:a/b", "http:api.toml", "faiss:Flat"]\ntrace = "t.csv"\nconnect = "./db"')
    backends = [one.settings.backend for one in study.configurations]
    assert backends == [f"{tmp_path}/mine.py:Mine:a/b", f"http:{tmp_path}/api.toml", "faiss:Flat"]
    settings = study.configurations[0].settings
    assert (study.data, study.out) == (tmp_path / "shop", tmp_path / "runs" / "study")
    assert (settings.trace, settings.connect) == (tmp_path / "t.csv", str(tmp_path / "db"))


def test_a_password_is_in_nothing_that_is_shown_or_stored(read, monkeypatch, tmp_path):
    monkeypatch.setenv("PG", "postgresql://u:hunter2@b/d")
    study = read("""backend = "pgvector"
        [[run]]
        connect = "postgresql://u:hunter2@a/d"
        [[run]]
        connect_env = "PG"
    """)
    assert all("hunter2" in one.settings.connect for one in study.configurations)
    with claimed(study.out, study, line_dataset(tmp_path)):
        assert "hunter2" not in repr(study) + (study.out / "study.json").read_text()


def test_a_folder_serves_one_command_at_a_time_and_is_never_taken_over(read, tmp_path):
    study, dataset = read('backend = "null"'), line_dataset(tmp_path)
    with claimed(study.out, study, dataset), pytest.raises(BadInput, match="Another command"):
        claimed(study.out, study, dataset).__enter__()
    with pytest.raises(BadInput, match="already exists"):
        claimed(dataset.path, study, dataset).__enter__()


def test_a_study_leaves_a_folder_to_a_command_that_reserved_it_just_after_the_check(read, tmp_path, monkeypatch):
    study, dataset = read('backend = "null"'), line_dataset(tmp_path)
    with ExitStack() as other, pytest.raises(BadInput, match="Another command"):
        monkeypatch.setattr(study_folder, "require_unused", lambda folder: other.enter_context(reserved(folder)))
        claimed(study.out, study, dataset).__enter__()
    assert not any(study.out.iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('backend = "null"\nrepeets = 3', "Did you mean 'repeats'"),
        ('backend = "null"\nobjective = "p99"', "Did you mean 'objectives'"),
        ('[[run]]\nbackend = "null"\n[[run]]\nparams.a = 1', r"In \[\[run\]\] 2: .*Did you mean 'param'"),
        ('[[runs]]\nbackend = "null"', "Did you mean 'run'"),
        ('[[run]]\nbackend = "null"\nout = "x"', "above the first table"),
        ('backend = "null"\nk = "ten"', "k must be a whole number"),
        ('backend = "null"\nk = true', "k must be a whole number"),
        ('backend = "null"\ndeadline = 20', "not a duration"),
        ('backend = "null"\nparam = "ef=3"', "takes names and values"),
        ('backend = "null"\nparam.ef = []', "empty list"),
        ('backend = "null"\nparam.ef = [1, 1]', "comes twice"),
        ('backend = "null"\nworkers = [1, 2]', "one value"),
        ('backend = "null"\nduration = "5s"', "applies only with"),
        ('backend = "null"\nconnect_env = "NO_SUCH_VARIABLE"', "not set"),
        ("backend = null", "not valid TOML.*line 2"),
        ("", "Give either --backend"),
        ("".join(f"param.p{number} = [1, 2]\n" for number in range(60)), "the limit is 10,000"),
    ],
)
def test_a_mistake_is_refused_with_its_place(read, text, message):
    with pytest.raises(BadInput, match=rf"study\.toml.*{message}"):
        read(text)
