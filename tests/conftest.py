import os
from functools import cache

import pytest
from hypothesis import settings

from serve_app.access.keys import API_KEYS, API_KEYS_FILE
from serve_app.access.sealing import SEALING_KEYS
from serve_app.settings.environment import NO_OUTSIDE_CONTACTS
from tests.support.commands import baton  # noqa: F401
from tests.support.models import load
from tests.support.postgres import Postgres
from tests.support.published import FAMILIES, load_published, with_markers

os.environ.update(NO_OUTSIDE_CONTACTS)
for variable in (
    API_KEYS,
    API_KEYS_FILE,
    SEALING_KEYS,
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
):
    os.environ.pop(variable, None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


@pytest.fixture(scope="session", params=FAMILIES)
def published(request, tmp_path_factory):
    """A publisher's template, by name and as a model."""
    return request.param, load_published(request.param, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A model for each family's name."""
    return cache(lambda family: load(with_markers(tmp_path_factory.mktemp(family), family), family=family))


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def sqlite(tmp_path, monkeypatch):
    monkeypatch.setattr("serve_app.store.reserve.RESERVE_BYTES", 2**10)
    return f"sqlite:///{tmp_path}/data/store.db"


@pytest.fixture(params=["sqlite", "postgresql"])
def store(request):
    """The URL of an empty database."""
    if request.param == "sqlite":
        return request.getfixturevalue("sqlite")
    return request.getfixturevalue("postgres").new_database()


def pytest_addoption(parser):
    parser.addoption("--vllm", action="store_true", help="also run the tests that start vLLM (`make test-vllm`)")
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")


def pytest_configure(config):
    config.addinivalue_line("markers", "vllm: starts the vLLM engine")


def _group(item):
    """Tests that share something slow to start, such as a graph or the publishers' models, run in one process."""
    if item.nodeid.startswith("tests/graph/"):
        return "graph"
    return "published" if "published" in item.fixturenames else item.path.stem


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group(item)))
    if not config.getoption("--vllm"):
        for item in items:
            if item.get_closest_marker("vllm"):
                item.add_marker(pytest.mark.skip(reason="starts vLLM: run `make test-vllm`"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"This test may not skip here. {report.longrepr[2]}"
    return report
