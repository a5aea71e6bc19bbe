import json
import subprocess
import sys
from dataclasses import replace

import grpc
import numpy as np
import psutil
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from recallbench.adapters import AdapterClient, AdapterSpec, launch, start_adapter
from recallbench.adapters.server.access import free_port, listening_place
from recallbench.adapters.testing import serving
from recallbench.base.errors import BadInput, RunFailed
from recallbench.data import create_dataset
from recallbench.runner.serving import serve
from recallbench.v1.channels import Endpoint
from tests.adapters import toys
from tests.adapters.toys import fill, query, streaming
from tests.runner.fixtures import problems_but_lateness
from tests.support import recallbench

CONNECT = "db://user:hunter2%21@localhost/x"


def database(folder, **build):
    return AdapterSpec(f"{toys.__file__}:Database", {"path": str(folder), **build}, CONNECT)


def ask(endpoint):
    with AdapterClient(endpoint) as client:
        return client.search(query()).int_ids[0]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux spreads a port's connections")
def test_processes_share_one_collection_which_is_dropped_at_the_end_and_leak_no_password(tmp_path, capfd):
    with start_adapter(replace(database(tmp_path), processes=2)) as adapter, AdapterClient(adapter.control) as client:
        fill(client, writable=False)
        pids = {ask(adapter.endpoint) for _ in range(40)}
        assert len(pids) == 2 and len(list(tmp_path.iterdir())) == 1
        with pytest.raises(RunFailed, match=r"UNAVAILABLE.*user:\*\*\*@localhost") as failure:
            client.search(query(text="fail"))
        said = f"{failure.value} {client.describe()} {[psutil.Process(pid).cmdline() for pid in pids]}"
        with pytest.raises(BadInput, match="is in use"):
            free_port("127.0.0.1", int(adapter.address.split(":")[1]))
    log = capfd.readouterr().err
    assert "connecting to" in log and "hunter2" not in said + log
    assert not list(tmp_path.iterdir()) and not any(map(psutil.pid_exists, pids))


def test_a_failure_to_start_is_one_message_without_the_password(tmp_path):
    with start_adapter(database(tmp_path, leak="true"), wait=False) as adapter, pytest.raises(BadInput) as failure:
        ask(adapter.endpoint)
    assert str(failure.value) == "cannot reach db://user:***@localhost/x"


def test_a_crash_is_named(tmp_path):
    with (
        pytest.raises(RunFailed, match="ended by signal 9"),
        start_adapter(database(tmp_path)) as adapter,
        AdapterClient(adapter.control) as client,
    ):
        fill(client, writable=False)
        client.search(query(text="crash"))


def test_an_adapter_says_whether_and_how_it_has_ended(tmp_path):
    with start_adapter(database(tmp_path)) as adapter, AdapterClient(adapter.control) as client:
        fill(client, writable=False)
        assert adapter.death() is None
        psutil.Process(adapter.pid).terminate()
        adapter.wait()
        assert "exit code 0" in adapter.death() and not list(tmp_path.iterdir())


def test_an_adapter_cleans_up_when_its_parent_is_killed(tmp_path):
    script = f"""
from recallbench.adapters import *
with start_adapter(AdapterSpec.from_json({database(tmp_path).to_json()!r})) as adapter:
    print(adapter.address, flush=True)
    input()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        with AdapterClient(Endpoint(parent.stdout.readline().decode().strip())) as client:
            fill(client, writable=False)
        children = psutil.Process(parent.pid).children()
        parent.kill()
    for _ in range(300):
        if not list(tmp_path.iterdir()):
            break
        psutil.wait_procs(children, 0.1)
    assert not list(tmp_path.iterdir())


def test_a_port_in_use_is_refused():
    with serving("null") as first, pytest.raises(BadInput, match="is in use"):
        start_adapter(AdapterSpec("null", listen=first.endpoint.address)).__enter__()


@pytest.mark.parametrize("listen", ["0.0.0.0:0", "[::]:0", "example.invalid:1"])
def test_listening_beyond_loopback_needs_a_token_or_client_certificates(listen, monkeypatch, tmp_path):
    spec = AdapterSpec("null", listen=listen, tls_cert=tmp_path, tls_key=tmp_path)
    with pytest.raises(BadInput, match="Other machines could reach"):
        listening_place(spec)
    assert listening_place(replace(spec, tls_client_ca=tmp_path))
    monkeypatch.setenv("RECALLBENCH_TOKEN", "sesame")
    assert listening_place(spec)


@pytest.mark.parametrize("listen", ["50051", ":1", "localhost:65536", "localhost:x", "::1:5"])
def test_a_malformed_address_is_refused(listen):
    with pytest.raises(BadInput, match="HOST:PORT"):
        listening_place(AdapterSpec("null", listen=listen))


@pytest.mark.parametrize("wrong", ["", "sesamE"])
def test_a_token_guards_everything_but_health(wrong, monkeypatch):
    monkeypatch.setenv("RECALLBENCH_TOKEN", "sesame\n")
    with serving("null") as trusted:
        assert trusted.search(query()).int_ids
        monkeypatch.setenv("RECALLBENCH_TOKEN", wrong)
        with AdapterClient(trusted.endpoint) as stranger:
            for call in (stranger.describe, stranger.build, lambda: stranger.search(query()), lambda: fill(stranger)):
                with pytest.raises(BadInput, match="token is missing or wrong"):
                    call()
            with streaming(stranger) as (_, answers), pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                next(answers)
        with trusted.endpoint.channel() as channel:
            assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1


@pytest.fixture
def identity(tmp_path):
    def issue(name, authority):
        issued = authority.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(tmp_path / f"{name}.pem")
        issued.private_key_pem.write_to_path(tmp_path / f"{name}.key")
        return {"tls_cert": tmp_path / f"{name}.pem", "tls_key": tmp_path / f"{name}.key"}

    return issue


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_admits_only_the_right_certificates(mutual, identity, tmp_path):
    authority, ca = trustme.CA(), tmp_path / "ca.pem"
    authority.cert_pem.write_to_path(ca)
    spec = AdapterSpec("null", tls_client_ca=ca if mutual else None, **identity("server", authority))
    with start_adapter(spec) as adapter:
        anonymous = replace(adapter.endpoint, tls_ca=ca)
        assert ask(replace(anonymous, **identity("client", authority)) if mutual else anonymous) == 0
        assert ask(adapter.control) == 0
        uncertified = [anonymous, replace(anonymous, **identity("other", trustme.CA()))] if mutual else []
        for endpoint in (Endpoint(adapter.address), adapter.endpoint, *uncertified):
            with pytest.raises(RunFailed):
                ask(endpoint)


@pytest.mark.parametrize("transport", ["unary", "stream"])
def test_a_load_passes_mutual_tls_and_a_token_and_records_neither(transport, identity, tmp_path, monkeypatch):
    monkeypatch.setenv("RECALLBENCH_TOKEN", "open-sesame")
    corpus, queries = np.split(np.random.default_rng(0).normal(size=(120, 4)).astype("f4"), [100])
    create_dataset(tmp_path / "data", corpus=corpus, queries=queries, metric="l2")
    authority, ca = trustme.CA(), tmp_path / "ca.pem"
    authority.cert_pem.write_to_path(ca)
    client = identity("client", authority)
    flags = ["--tls-ca", ca, "--tls-cert", client["tls_cert"], "--tls-key", client["tls_key"], "--transport", transport]
    flags += ["--rate", 50, "--duration", "0.4s", "--warmup", "0s", "--deadline", "30s", "--json"]
    with serve(
        AdapterSpec("faiss:Flat", tls_client_ca=ca, **identity("server", authority)), tmp_path / "data"
    ) as adapter:
        # A busy machine may make the run invalid by its send lag.
        done = recallbench(
            "run", "data", "--target", adapter.address, *flags, "--out", "run", code=(0, 3), cwd=tmp_path
        )
    scores = json.loads(done.stdout)
    assert scores["measures"]["ann_recall@10"]["value"] == 1 and not problems_but_lateness(scores["problems"])
    written = b"".join(path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())
    for secret in (b"open-sesame", client["tls_key"].read_bytes().splitlines()[1]):
        assert secret not in written + (done.stdout + done.stderr).encode()


def test_python_ends_though_an_adapter_was_left_open():
    script = "from recallbench.adapters import *; block = start_adapter(AdapterSpec('null')); block.__enter__()"
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0


def test_an_adapter_that_had_to_be_killed_is_not_said_to_have_crashed(monkeypatch):
    monkeypatch.setattr(launch, "STOP_GRACE_S", 0.05)
    stuck = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); print(flush=True); time.sleep(60)"
    with subprocess.Popen([sys.executable, "-c", stuck], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        adapter = launch.AdapterProcess(process)
        assert (adapter.stop(), process.wait(), adapter.stop()) == (False, -9, False)
