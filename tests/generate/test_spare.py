import asyncio

import pytest

from deployments.generate import spare


@pytest.mark.parametrize(("prompt_tokens", "admitted"), [(100, 16), (85_000, 1)])
async def test_a_long_history_keeps_the_engine_in_use_through_its_pause(monkeypatch, prompt_tokens, admitted):
    now, inside = 1000, []
    monkeypatch.setattr(spare, "monotonic", lambda: now)
    capacity = spare.SpareCapacity(256, lambda: False, is_one_step=False)
    for tokens in (prompt_tokens, 1):
        capacity.begin_interactive()
        capacity.end_interactive(tokens)
    now += 60

    async def line():
        async with capacity.place(None):
            inside.append(1)
            await asyncio.Event().wait()

    lines = [asyncio.create_task(line()) for _ in range(40)]
    await asyncio.sleep(0.01)
    assert len(inside) == admitted
    for task in lines:
        task.cancel()
    await asyncio.wait(lines)
