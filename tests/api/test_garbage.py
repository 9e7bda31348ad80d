"""A request's text is freed when it ends. In a reference cycle, it would wait for a rare full collection."""

import asyncio
import gc
import tracemalloc

from deployments.runtime.memory import DEFAULT_CACHE_MIB, limit_caches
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


async def test_no_request_leaves_its_history_to_the_garbage_collector(sqlite):
    garbage = {}
    limit_caches(0)
    async with LocalGraph(load(engine_args={"max_model_len": 30_000, "step_ms": 0}), store=sqlite) as graph:
        await graph.respond(max_output_tokens=1)
        gc.collect()
        gc.freeze()
        gc.disable()
        tracemalloc.start()
        try:
            for number, (path, body, status) in enumerate(BODIES):
                for stream in (False, True):
                    request = graph.http.build_request("POST", path, json=body | {"stream": stream})
                    assert (await graph.http.send(request)).status_code == status
                    await asyncio.sleep(0.3 if body.get("background") else 0.02)
                    held = tracemalloc.get_traced_memory()[0]
                    gc.collect()  # The client's own cycle is still alive, through `request`.
                    garbage[number, stream] = held - tracemalloc.get_traced_memory()[0]
                    del request
                    gc.collect()
        finally:
            tracemalloc.stop()
            gc.enable()
            gc.unfreeze()
            limit_caches(DEFAULT_CACHE_MIB)
    assert {case: size for case, size in garbage.items() if size > 0.7 * len(TEXT)} == {}
