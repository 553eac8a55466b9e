import asyncio
import time

import pytest

from iceveil.deadlines import Deadlines


async def wait(deadlines, seconds, after=0):
    await asyncio.sleep(after)
    began = time.monotonic()
    try:
        with deadlines:
            await asyncio.sleep(seconds)
    except TimeoutError:
        assert asyncio.current_task().cancelling() == 0
        return time.monotonic() - began
    return None


async def test_each_wait_has_its_whole_time_and_only_a_longer_one_is_ended():
    deadlines = Deadlines(0.05)
    for _ in range(2):
        short, *long = await asyncio.gather(wait(deadlines, 0), wait(deadlines, 60), wait(deadlines, 60, after=0.03))
        assert short is None
        assert min(long) >= 0.05


def test_a_timer_that_ended_with_its_loop_is_replaced():
    deadlines = Deadlines(0.05)
    assert asyncio.run(wait(deadlines, 0)) is None
    assert asyncio.run(wait(deadlines, 60))


@pytest.mark.parametrize("has_expired", [False, True])
async def test_a_cancellation_is_never_taken_for_a_timeout(has_expired):
    deadlines = Deadlines(0 if has_expired else 60)

    async def cancelled():
        with deadlines:
            try:
                await asyncio.sleep(60 if has_expired else 0)
            finally:
                asyncio.current_task().cancel()
                await asyncio.sleep(60)

    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(cancelled())


async def test_a_wait_in_the_clean_up_after_a_cancellation_times_out():
    asyncio.current_task().cancel()
    with pytest.raises(asyncio.CancelledError):
        await asyncio.sleep(0)
    with pytest.raises(TimeoutError), Deadlines(0):
        await asyncio.sleep(60)
    assert asyncio.current_task().uncancel() == 0
