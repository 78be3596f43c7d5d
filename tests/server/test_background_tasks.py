import asyncio
import contextlib

import pytest

from cukiln_server.runtime.wiring import cancel_until_done

pytestmark = pytest.mark.quick


def test_a_background_task_that_swallows_a_cancellation_still_ends():
    async def background_task():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(60)
        await asyncio.sleep(60)

    async def stop_it():
        task = asyncio.create_task(background_task())
        await asyncio.sleep(0)
        await asyncio.wait_for(cancel_until_done([task]), 20)
        return task.cancelled()

    assert asyncio.run(stop_it())
