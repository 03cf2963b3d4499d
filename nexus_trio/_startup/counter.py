"""Counts the tasks that are inside a block, so that another task can wait for there to be none."""

import trio


class TaskCounter:
    def __init__(self) -> None:
        self._count = 0
        self._waiters = trio.lowlevel.ParkingLot()

    def __enter__(self) -> None:
        self._count += 1

    def __exit__(self, *error: object) -> None:
        self._count -= 1
        self._waiters.unpark_all()

    async def wait_for_none(self) -> None:
        while self._count:
            await self._waiters.park()
