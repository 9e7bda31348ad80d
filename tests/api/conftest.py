import pytest

from tests.support.local import LocalGraph
from tests.support.models import load, write_script


@pytest.fixture(scope="session")
def script(tmp_path_factory):
    lines = [{"when": "hello", "output": "Ahoy, 🌊 sailor."}, {"when": "count", "output": "one two three four"}]
    return write_script(tmp_path_factory.mktemp("replay") / "script.jsonl", lines)


@pytest.fixture
def graph(script):
    return LocalGraph(load(engine_args={"script": script}))
