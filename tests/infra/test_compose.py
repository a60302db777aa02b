import re
import tomllib
from pathlib import Path

import pytest
from ruamel.yaml import YAML

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def services():
    return YAML(typ="safe").load(ROOT / "infra/compose.yaml")["services"]


def test_only_the_two_uis_and_s3_are_published_and_only_on_loopback(services):
    ports = {port for service in services.values() for port in service.get("ports", [])}
    mapped = ["4200:4200", "${MLFLOW_PORT:-5000}:5000", "8333:8333"]
    assert ports == {f"127.0.0.1:{each}" for each in mapped}


def test_every_password_must_be_given(services):
    secrets = [
        value
        for service in services.values()
        for name, value in service["environment"].items()
        if re.search("PASSWORD|SECRET|AUTH", name)
    ]
    assert len(secrets) >= len(services)
    assert all(re.fullmatch(r"(edgeproof:)?\$\{\w+:\?.+\}", value) for value in secrets)


def test_services_address_each_other_by_names_that_exist(services):
    values = [value or "" for each in services.values() for value in each["environment"].values()]
    hosts = set(re.findall(r"(?://|@)([a-z]\w+):\d+", " ".join(values)))
    assert hosts == {"postgres", "prefect", "mlflow", "s3"} <= set(services)


def test_the_image_copies_all_that_the_wheel_is_built_from():
    lines = re.findall(r"^COPY (.+) \S+$", (ROOT / "infra/Dockerfile").read_text(), re.MULTILINE)
    copied = set(" ".join(lines).split())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["setuptools"]["package-dir"].values()
    assert copied >= {*packages, "pyproject.toml", project["project"]["readme"]}
    assert all((ROOT / name).exists() for name in copied)
