"""A request's text is freed when it ends. In a reference cycle, it would wait for a rare full collection."""

import asyncio
import gc

from tests.support.local import LocalGraph
from tests.support.models import load

TEXT = "wall " * 20_000
MESSAGES = {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 2}
INPUT = {"input": [{"role": "user", "content": TEXT}], "max_output_tokens": 2}
BODIES = [
    ("/v1/chat/completions", MESSAGES, 200),
    ("/v1/chat/completions", MESSAGES | {"tool_choice": "required"}, 400),
    ("/v1/chat/completions", MESSAGES | {"messages": MESSAGES["messages"] * 2}, 400),
    ("/v1/messages", MESSAGES, 200),
    ("/v1/responses", INPUT, 200),
    ("/v1/responses", INPUT | {"store": False}, 200),
    ("/v1/responses", INPUT | {"background": True}, 200),
]


def large_garbage():
    """The types of the unreachable objects that hold a text or ids as long as the history."""
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    gc.set_debug(0)
    found, gc.garbage[:] = gc.garbage[:], []

    def is_large(value):
        return isinstance(value, str | bytes | bytearray) and len(value) > len(TEXT) / 2

    return {type(holder).__name__ for holder in found if any(map(is_large, gc.get_referents(holder)))}


async def test_no_request_leaves_its_history_to_the_garbage_collector(sqlite):
    garbage, requests = {}, []  # The client's own objects are kept, because they form cycles.
    async with LocalGraph(load(engine_args={"max_model_len": 30_000, "step_ms": 0}), store=sqlite) as graph:
        await graph.respond(max_output_tokens=1)
        gc.collect()
        gc.freeze()
        gc.disable()
        try:
            for number, (path, body, status) in enumerate(BODIES):
                for stream in (False, True):
                    requests.append(graph.http.build_request("POST", path, json=body | {"stream": stream}))
                    assert (await graph.http.send(requests[-1])).status_code == status
                    await asyncio.sleep(0.3 if body.get("background") else 0.02)
                    garbage[number, stream] = large_garbage()
                    gc.collect()
        finally:
            gc.enable()
            gc.unfreeze()
    assert {case: holders for case, holders in garbage.items() if holders} == {}
