"""The stored form of a run's journal, against records that the release of each format wrote."""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from msgspec import inspect
from msgspec.structs import replace

from deployments.contracts.model import Location
from deployments.contracts.request import Constraints, Format
from serve_app.runs import format_1, journal
from serve_app.runs.plan import Plan, RunStep
from serve_app.tools import records
from tests.store.files.write_runs import graph_on, model_in
from tests.support.harbour import harbour, serving
from tests.support.local import events
from tests.support.responses import check_stream
from tests.support.scripted import PORT, scripted_model

FILES = Path(__file__).parents[1] / "store" / "files"
KEPT = json.loads((FILES / "format-1-runs.json").read_bytes())
BY_CLASS = {each.live: each for each in journal.CONVERSIONS}


def classes_in(kind):
    """Every struct that a value of this type can hold, leaving out the fields that a conversion drops."""
    if isinstance(kind, inspect.StructType):
        dropped = BY_CLASS[kind.cls].dropped if kind.cls in BY_CLASS else ()
        return {kind.cls}.union(*(classes_in(field.type) for field in kind.fields if field.name not in dropped))
    inner = [getattr(kind, name) for name in ("item_type", "value_type") if hasattr(kind, name)]
    return set().union(*map(classes_in, [*inner, *getattr(kind, "types", ()), *getattr(kind, "item_types", ())]))


def literals(kind):
    return set(kind.values) if isinstance(kind, inspect.LiteralType) else set()


@pytest.mark.parametrize("conversion", journal.CONVERSIONS, ids=lambda each: each.live.__name__)
def test_every_field_of_a_contract_is_stored_or_dropped(conversion):
    live, stored = ({f.name: f.type for f in inspect.type_info(c).fields} for c in (conversion.live, conversion.stored))
    undecided = live.keys() - {*conversion.copied, *conversion.dropped, *conversion.to_live, *conversion.optional}
    assert not undecided, f"`CONVERSIONS` must say how {sorted(undecided)} of {conversion.live.__name__} are stored."
    gone = {*conversion.copied, *conversion.to_live} - live.keys()
    assert not gone, f"`CONVERSIONS` must say what becomes of the stored {sorted(gone)}."
    for name in conversion.copied:
        assert (name, type(live[name]), literals(live[name])) == (name, type(stored[name]), literals(stored[name]))


def test_no_contract_is_stored_as_it_is():
    in_use = classes_in(inspect.type_info(tuple[Plan, RunStep]))
    assert {cls for cls in in_use - BY_CLASS.keys() if cls.__module__ != records.__name__} == set()
    stored = classes_in(inspect.type_info(tuple[format_1.StoredPlan, format_1.StoredStep]))
    assert {cls.__module__ for cls in stored} == {format_1.__name__, records.__name__}


@pytest.mark.parametrize("file", [run["file"] for run in KEPT.values()])
def test_a_journal_is_written_as_format_1_was_but_for_its_routing_hashes(file, tmp_path):
    with closing(sqlite3.connect(shutil.copy(FILES / file, tmp_path))) as connection:
        plan, *steps = [data for [data] in connection.execute("SELECT steps FROM run_steps ORDER BY position")]
    unrouted = re.sub(rb'"affinity":\[\[[\d,]*\],\w+,false\]', b'"affinity":[[],null,false]', plan)
    assert journal.encode_plan(journal.decode_plan(plan)) == unrouted
    assert steps
    assert [journal.encode_steps(journal.decode_steps(data)) for data in steps] == steps


def test_a_model_has_the_key_under_which_format_1_stored_its_runs():
    spec = replace(scripted_model().spec, source=Location("org/model", "abc"), tokenizer=Location("/models/m"))
    assert journal.model_key(spec) == "50f190f65ce5d54dde191009021a7509"


def timeless(stream):
    """The events without the time of completion, and without the way in which the text happened to be cut."""
    joined = []
    for event in events(re.sub(r'"completed_at":\d+', '"completed_at":0', stream)):
        del event["sequence_number"]
        if "delta" in event and joined[-1]["type"] == event["type"]:
            joined[-1] |= {key: joined[-1][key] + event[key] for key in ("delta", "logprobs") if key in event}
        else:
            joined.append(event)
    return joined


@pytest.mark.parametrize(
    ("name", "constraints", "tool_calls"),
    [
        (
            "constrained",
            Constraints(format=Format("json_schema", PORT, "text.format", "chart"), reasoning_budget=50),
            [],
        ),
        ("tool loop", Constraints(allowed_tools=["bells__ring", "harbour__tide"]), ["Cork"]),
    ],
)
async def test_a_run_that_format_1_left_in_mid_reply_ends_as_it_did_there(name, constraints, tool_calls, tmp_path):
    kept, model, log = KEPT[name], model_in(tmp_path), []
    file = shutil.copy(FILES / kept["file"], tmp_path)
    with closing(sqlite3.connect(file)) as connection, connection:
        connection.execute("UPDATE runs SET model = ?", [journal.model_key(model.spec)])  # Its folder is another here.
    with serving(harbour(log).streamable_http_app()) as url:
        async with graph_on(model, file, url) as graph:
            stream = (await graph.http.get(f"/v1/responses/{kept['id']}?stream=true")).text
    assert check_stream(events(stream))["status"] == "completed"
    assert timeless(stream) == timeless(kept["stream"])
    assert [model.tokenizer.decode(prompt.sequences[0].prompt_ids) for prompt in graph.prompts] == kept["prompts"]
    assert graph.prompts[0].sequences[0].generated_ids
    assert (graph.prompts[0].constraints, log) == (constraints, tool_calls)
