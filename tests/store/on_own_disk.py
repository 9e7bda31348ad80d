"""Scenarios for a file system that they may fill and remount. `test_disk.py` runs each in a mount namespace."""

import asyncio
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.support.local import LocalGraph
from tests.support.scripted import scripted_model


def mount(*arguments):
    subprocess.run(["mount", *map(str, arguments)], check=True)


def graph_on(disk):
    return LocalGraph(scripted_model(max_model_len=32768), store=f"sqlite:///{disk}/store.db")


async def until_stored(graph):
    async with asyncio.timeout(20):
        while (response := await graph.http.post("/v1/responses", json={"input": "hello"})).status_code != 200:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
    return response.json()["id"]


async def read_only(disk, earlier):
    """`earlier` is what an earlier server has left: nothing, a closed file, or one with its journal as after a kill."""
    stored = None
    if earlier != "nothing":
        async with graph_on(disk) as graph:
            stored = await until_stored(graph)
            files = {file: file.read_bytes() for file in disk.glob("store.db*")}
        for file, data in files.items() if earlier == "journal" else ():
            file.write_bytes(data)
    mount("-o", "remount,ro", disk)
    graph = graph_on(disk)
    try:
        await graph.database.open()
        raise AssertionError("It opened without a word.")
    except ConnectionError:
        graph.services.start(graph.app)
    await graph.respond(status=503)
    await graph.respond(store=False)
    await asyncio.sleep(1.5)
    mount("-o", "remount,rw", disk)
    for each in filter(None, [await until_stored(graph), stored]):
        await graph.get(f"/v1/responses/{each}")
    await graph.services.close()


async def full(disk, _):
    async def store(graph):
        return await graph.http.post(
            "/v1/conversations", json={"items": [{"role": "user", "content": os.urandom(2**18).hex()}]}
        )

    async with graph_on(disk) as graph:
        stored = [(await graph.respond(os.urandom(9000).hex(), max_output_tokens=1))["id"] for _ in range(3)]
        conversations = [(await store(graph)).json()["id"] for _ in range(3)]
        with suppress(OSError), (disk / "other").open("wb", buffering=0) as other:
            while other.write(bytes(4096)):
                pass
        for _ in range(4):  # What a deletion has freed can be used, again and again.
            for _ in range(50):
                if (response := await store(graph)).status_code != 200:
                    break
                conversations.append(response.json()["id"])
            assert (response.status_code, "disk is full" in response.text) == (503, True), response.text
            for _ in range(2):
                (await graph.http.delete(f"/v1/conversations/{conversations.pop()}")).raise_for_status()
            conversations += [(await store(graph)).raise_for_status().json()["id"]]
        (await graph.http.delete(f"/v1/responses/{stored[0]}")).raise_for_status()
        await graph.get(f"/v1/responses/{stored[1]}")
        (disk / "other").unlink()
        for _ in range(8):
            (await store(graph)).raise_for_status()
        assert (disk / "store.db-reserve").stat().st_size > 0


if __name__ == "__main__":
    scenario, folder, argument = sys.argv[1:]
    mount("-t", "tmpfs", "-o", "size=64m", "disk", folder)
    asyncio.run(globals()[scenario](Path(folder), argument))
