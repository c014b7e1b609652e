"""With no container engine: the real tools check the files, and the commands run as processes."""

import json
import os
import re
import secrets
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from tests.stack import Stack, tool

INFRA = Path(__file__).parents[2] / "infra"
SECRETS = ("POSTGRES_PASSWORD", "PREFECT_PASSWORD", "S3_ACCESS_KEY", "S3_SECRET_KEY")
REQUIRE_TLS = "DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION"
slow, with_flows = pytest.mark.slow, pytest.mark.xdist_group("flows")


def test_stack_has_no_default_password_and_publishes_only_on_loopback():
    text = (INFRA / "compose.yaml").read_text()
    uses = re.findall(r"\$\{(\w*(?:PASSWORD|KEY))(..)", text)
    assert {name for name, _ in uses} == set(SECRETS) and {how for _, how in uses} == {":?"}
    ports = [p for each in yaml.safe_load(text)["services"].values() for p in each.get("ports", [])]
    assert all(port.startswith(("127.0.0.1:", "${HLOFLOW_BIND:-127.0.0.1}:")) for port in ports)
    for path in (INFRA / "kubernetes").iterdir():
        assert not re.search(
            r"kind: (Secret|Ingress)|NodePort|LoadBalancer|host",
            path.read_text().replace("--host", ""),
        )


def test_every_dask_process_of_the_stack_requires_tls_and_locks_its_pages():
    services = yaml.safe_load((INFRA / "compose.yaml").read_text())["services"]
    for name in ("scheduler", "worker", "serve"):
        assert services[name]["environment"][REQUIRE_TLS] == "True"
        assert (name == "serve") != ("hloflow.flows.dashboard" in services[name]["command"])
    assert [path.name for path in INFRA.rglob("*.yaml") if "tcp://" in path.read_text()] == []


@slow
@pytest.mark.parametrize("name", ["Dockerfile", "endpoint.Dockerfile"])
def test_dockerfile_passes_hadolint_and_does_not_run_as_root(tmp_path, name):
    Stack(tmp_path).run(tool("hadolint"), INFRA / name)
    assert re.findall(r"(?m)^USER (\d+)", (INFRA / name).read_text()) == ["10001"]


def manifests(stack):
    return stack.run(tool("kubectl"), "kustomize", INFRA / "kubernetes").stdout


@slow
def test_manifests_pass_kubernetes_own_schemas(tmp_path):
    validator = pytest.importorskip("kubernetes_validate")
    objects = list(yaml.safe_load_all(manifests(Stack(tmp_path))))
    for each in objects:
        validator.validate(each, "1.33", strict=True)
    pods = [each["spec"]["template"]["spec"] for each in objects if each["kind"] == "Deployment"]
    assert len(pods) == 5 and all(pod["securityContext"]["runAsNonRoot"] for pod in pods)
    (settings,) = [each for each in objects if each["kind"] == "ConfigMap"]
    in_compose = yaml.safe_load((INFRA / "compose.yaml").read_text())["x-tls"]
    assert settings["data"] == in_compose
    given = {"configMapRef": {"name": settings["metadata"]["name"]}}
    with_keys = [
        each["name"]
        for pod in pods
        for each in pod["containers"]
        if given in each.get("envFrom", []) and each["volumeMounts"][0]["mountPath"] == "/keys"
    ]
    assert sorted(with_keys) == ["runner", "scheduler", "worker"]


def compose(stack, **given):
    words = [tool("docker-compose"), "--env-file", os.devnull, "-f", INFRA / "compose.yaml"]
    return stack.run(*words, "config", "--format", "json", check=False, **given)


@slow
def test_compose_refuses_to_start_without_its_passwords(tmp_path):
    refused = compose(Stack(tmp_path))
    assert refused.returncode and "set it in infra/.env" in refused.stderr


def start_postgres(stack, host, environment):
    """What its image does on first start. PostgreSQL refuses to run as root."""
    initdb = Path(tool("initdb", *Path("/usr/lib/postgresql").glob("*/bin"))).resolve()
    data = Path(stack.run("mktemp", "-d", "-p", "/tmp").stdout.strip())
    stack.callback(shutil.rmtree, data, ignore_errors=True)
    (data / "password").write_text(environment["POSTGRES_PASSWORD"])
    shutil.chown(data, "nobody")
    user, nobody = environment["POSTGRES_USER"], ["setpriv", "--reuid", "nobody", "env", "-C", data]
    flags = ["-D", "db", "-U", user, "--pwfile", "password", "-A", "scram-sha-256", "-E", "UTF8"]
    stack.run(*nobody, initdb, *flags, "--no-sync")
    stack.start("postgres", *host, *nobody, initdb.with_name("postgres"), "-D", "db", "-k", data)
    create = [initdb.with_name("createdb"), "-h", "127.0.0.1", "-U", user, user]
    password = {"PGPASSWORD": environment["POSTGRES_PASSWORD"]}
    stack.until(lambda: not stack.run(*host, *create, check=False, **password).returncode)


@slow
@with_flows
def test_the_stacks_own_commands_convert_a_model_and_so_does_the_work_pool(example, tmp_path):
    """On a host with no network, where each service's name means its loopback address."""
    weed = tool("weed")
    with Stack(tmp_path, no_proxy="*") as stack:
        checked = compose(stack, **{name: secrets.token_hex(12) for name in SECRETS})
        assert not checked.returncode, checked.stderr
        (tmp_path / "keys").mkdir()
        services = json.loads(checked.stdout.replace("/keys/", f"{tmp_path}/keys/"))["services"]
        objects = manifests(stack)
        (tmp_path / "hosts").write_text(f"127.0.0.1 localhost {' '.join(services)}\n")
        named = 'mount --bind "$0" /etc/hosts && exec "$@"'
        host = [*stack.namespace()[1], "unshare", "--mount", "sh", "-c", named, tmp_path / "hosts"]
        (tmp_path / "data").mkdir()

        def words(name):
            mounted = {"/jobs/jobs.toml": str(INFRA / "jobs.toml"), "-dir=/data": "-dir=data"}
            entrypoint = [weed] if name == "s3" else []
            return [*host, *entrypoint, *(mounted.get(w, w) for w in services[name]["command"])]

        def succeeds(*command, like):
            return not stack.run(*command, check=False, **services[like]["environment"]).returncode

        start_postgres(stack, host, services["postgres"]["environment"])
        stack.run(*words("keys"))
        for name in ("s3", "prefect", "scheduler", "worker"):
            stack.start(name, *words(name), **services[name].get("environment", {}))
        stack.until(lambda: succeeds(*words("bucket"), like="bucket"), pause=2)
        health = services["prefect"]["healthcheck"]["test"][1:]
        stack.until(lambda: succeeds(*host, *health, like="prefect"), pause=2)
        client = services["serve"]["environment"]
        stack.start("serve", *words("serve"), **client)

        def in_store(code, **more):
            script = f"import s3fs; s3 = s3fs.S3FileSystem(); {code}"
            return stack.run(*host, sys.executable, "-c", script, check=False, **client | more)

        assert not in_store(f"s3.put({str(example)!r}, 'hloflow/incoming/mlp')").returncode
        assert in_store("s3.cat('hloflow/incoming/mlp')", AWS_SECRET_ACCESS_KEY="guess").returncode
        stack.until(lambda: "Serving at" in stack.log("serve"))
        run = [*host, "prefect", "deployment", "run", "--watch", "--watch-interval", 2]
        stack.run(*run, "batch/jobs", **client)
        assert (
            "run and passed"
            in in_store("print(s3.cat('hloflow/bundles/mlp/manifest.json'))").stdout
        )

        for port in (4200, 8786, 8787):
            probe = f"import tests.stack as s; assert s.turns_away_strangers({port})"
            stack.run(*host, sys.executable, "-c", probe, PYTHONPATH=str(INFRA.parent))

        (runner,) = [o for o in yaml.safe_load_all(objects) if o["metadata"]["name"] == "runner"]
        (container,) = runner["spec"]["template"]["spec"]["containers"]
        stack.start("runner", *host, *container["command"], **client)
        stack.until(lambda: "started" in stack.log("runner"))
        shutil.copy(INFRA / "prefect.yaml", tmp_path)
        stack.run(*host, "prefect", "--no-prompt", "deploy", "--all", **client)
        stack.run(*run, "validate/cluster", "--param", "bundle=s3://hloflow/bundles/*", **client)
        # Deployments that were registered with a plain address reach the same scheduler.
        plain = ["--param", "scheduler=tcp://scheduler:8786", "--param", "no_executables=true"]
        bundles = ["--param", "bundle=s3://hloflow/bundles/*"]
        stack.run(*run, "validate/cluster", *bundles, *plain, **client)
