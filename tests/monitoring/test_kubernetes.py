"""The Kubernetes manifests: against the API's schemas, against each other, and as local processes."""

import re
import subprocess

import grpc
import pytest
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

from recallbench.records import Run
from recallbench.v1.channels import Endpoint
from tests.monitoring.containers import Containers
from tests.monitoring.scraping import DEPLOY, answers, scrape
from tests.runner.fixtures import small_dataset, wait_for
from tests.support import program

SECRET = {"RECALLBENCH_TOKEN": "for-the-service", "RECALLBENCH_WORKER_TOKEN": "for-the-workers"}


@pytest.fixture(scope="module")
def objects():
    built = subprocess.run([program("kustomize"), "build", DEPLOY / "kubernetes"], capture_output=True, check=True)
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(built.stdout)}


@pytest.fixture(scope="module")
def pods(objects):
    return {name: each["spec"]["template"] for (kind, name), each in objects.items() if kind in ("Deployment", "Job")}


def selected(pods, labels):
    return [name for name, pod in pods.items() if labels.items() <= pod["metadata"]["labels"].items()]


def test_the_manifests_fit_the_schemas(objects):
    validator = pytest.importorskip("kubernetes_validate.utils")
    for each in objects.values():
        validator.validate(each, validator.latest_version(), strict=True)


def test_pods_are_confined_and_only_workers_reach_locust(objects, pods):
    for pod in pods.values():
        assert pod["spec"]["securityContext"]["runAsNonRoot"]
        for container in pod["spec"]["containers"] + pod["spec"].get("initContainers", []):
            assert container["image"] == "recallbench:0.2.0"
            assert container["resources"]["limits"].keys() == {"cpu", "memory"}
            assert container["securityContext"]["readOnlyRootFilesystem"]
            assert "ports" not in container or {"readinessProbe", "livenessProbe"} <= container.keys()
    for (kind, name), service in objects.items():
        assert kind != "Service" or selected(pods, service["spec"]["selector"]) == [name]
    policy = objects["NetworkPolicy", "recallbench-master"]["spec"]
    assert selected(pods, policy["podSelector"]["matchLabels"]) == ["recallbench-master"]
    [[peer]] = [rule["from"] for rule in policy["ingress"] if 5557 in [port["port"] for port in rule["ports"]]]
    assert selected(pods, peer["podSelector"]["matchLabels"]) == ["recallbench-worker"]


def test_the_pods_make_a_distributed_run_and_pass_their_probes(objects, pods, tmp_path):
    dataset = small_dataset(tmp_path / "data", queries=40)

    def start(name, container):
        variables = {
            each["name"]: SECRET[each["valueFrom"]["secretKeyRef"]["key"]] for each in container.get("env", ())
        }
        for source in container["envFrom"]:
            variables |= (
                SECRET if "secretRef" in source else objects["ConfigMap", source["configMapRef"]["name"]]["data"]
            )
        settings = variables | {"DURATION": "500ms", "GOAL": "ann_recall@10>=0.1"}
        program, *arguments = container.get("command") or [None, *container["args"]]
        arguments = [re.sub(r"\$\((\w+)\)", lambda match: settings[match[1]], text) for text in arguments]
        return stack.start(name, arguments, variables, program)

    def ready(name):
        [container] = pods[name]["spec"]["containers"]
        probe, ports = container["readinessProbe"], {port["name"]: port["containerPort"] for port in container["ports"]}
        if get := probe.get("httpGet"):
            return answers(stack.local(name, f"http://{name}:{ports[get['port']]}{get['path']}"))
        with Endpoint(stack.local(name, f"{name}:{probe['grpc']['port']}")).channel() as channel:
            try:
                asked = health_pb2.HealthCheckRequest(service=probe["grpc"]["service"])
                return (
                    health_pb2_grpc.HealthStub(channel).Check(asked, 5).status == health_pb2.HealthCheckResponse.SERVING
                )
            except grpc.RpcError:
                return False

    with Containers(tmp_path, list(pods), {"/data/current": dataset.path}) as stack:
        mains = {name: pod["spec"]["containers"][0] for name, pod in pods.items()}
        waiting = start("recallbench-master", pods["recallbench-master"]["spec"]["initContainers"][0])
        start("recallbench-adapter", mains["recallbench-adapter"])
        wait_for(lambda: ready("recallbench-adapter"))
        start("recallbench-canary", mains["recallbench-canary"])
        master = start("recallbench-master", mains["recallbench-master"])
        count = objects["Job", "recallbench-worker"]["spec"]["parallelism"]
        workers = [start("recallbench-worker", mains["recallbench-worker"]) for _ in range(count)]
        assert [process.wait(120) for process in (waiting, *workers)] == [0, 0, 0]

        # The run is over, and its last values are still served.
        assert ready("recallbench-master") and ready("recallbench-canary")
        [report] = [trial.report for trial in Run.open(next((tmp_path / "runs").iterdir())).trials("load")]
        assert len(report.workers) == 2
        assert scrape(stack.local("", "recallbench-master:9464"))["latency_seconds_count"] == report.scheduled
        assert scrape(stack.local("", "recallbench-adapter:9464"))["index_memory_bytes"] > dataset.vectors.nbytes
        wait_for(lambda: scrape(stack.local("", "recallbench-canary:9464"))["requests_total ok"])
        master.terminate()
        assert master.wait(60) in (0, 3)
