import sys
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from recallbench.adapters import Config, Param, make_backend
from recallbench.base.errors import BadInput

pytestmark = pytest.mark.usefixtures("capped_memory")

HEAD = "from recallbench.adapters import *\nclass Mine(Backend):\n    search = stats = lambda self: None\n"


@pytest.mark.parametrize(
    ("source", "suffix", "message"),
    [
        (HEAD, "", r"as in mine\.py:Mine"),
        (HEAD, ":Min", "Did you mean 'Mine'"),
        (HEAD, ":Hits", "not a subclass"),
        (HEAD, ":Backend", "must define search"),
        (HEAD, ":Mine", "must define create, add, build, count"),
        (HEAD, ":Mine:big", "Unknown index 'big'"),
        (HEAD + "    def __init__(self, config): pass", ":Mine", r"must call super"),
        ("\nimport no_such_module", ":Mine", "line 2, raised ModuleNotFoundError"),
        ("def (", ":Mine", "SyntaxError"),
    ],
)
def test_a_faulty_plug_in_gets_a_clear_message(source, suffix, message, tmp_path):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(BadInput, match=message):
        make_backend(f"{tmp_path}/mine.py{suffix}")


def test_an_installed_plug_in_is_found_by_its_entry_point(tmp_path, monkeypatch):
    info = tmp_path / "mine-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[recallbench.backends]\nscan = tests.adapters.toys:Scan\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert make_backend("scan").label == "scan"
    with pytest.raises(BadInput, match="Did you mean 'scan'"):
        make_backend("scam")


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "recallbench.adapters.backends.usearch", None)
    with pytest.raises(BadInput, match=r"pip install '\.\[usearch\]'"):
        make_backend("usearch")


def test_settings_that_do_not_apply_are_refused():
    for config in (Config(connect="db://localhost"), Config(build={"M": "1"})):
        with pytest.raises(BadInput):
            make_backend("null", config)


@given(
    st.lists(st.sampled_from(["null", ":", ".py", "~", "/", "\0", " ", "x" * 300]) | st.text(max_size=4), max_size=5)
)
def test_any_backend_text_gives_a_backend_or_a_refusal(parts):
    with suppress(BadInput):
        assert make_backend("".join(parts)).label == "null"


@given(st.sampled_from([int, float, bool]), st.text(max_size=6) | st.sampled_from(["nan", "inf", "1e999", "9" * 5000]))
def test_any_parameter_text_gives_a_value_in_range_or_a_refusal(kind, text):
    with suppress(BadInput):
        value = Param(kind, minimum=0, maximum=100).parse("p", text)
        assert type(value) is kind and 0 <= value <= 100
