import asyncio
import contextlib

from cukiln_server.farm import cancel_until_done


def test_a_chore_that_swallows_a_cancellation_still_ends():
    async def chore():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(60)
        await asyncio.sleep(60)

    async def stop_it():
        task = asyncio.create_task(chore())
        await asyncio.sleep(0)
        await asyncio.wait_for(cancel_until_done([task]), 20)
        return task.cancelled()

    assert asyncio.run(stop_it())
