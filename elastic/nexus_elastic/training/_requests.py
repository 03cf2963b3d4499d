"""What the program asks of the group. A request may come from any thread, or a signal handler."""

from contextlib import suppress

import trio

from nexus_elastic import ElasticWorld

from ._run import Run


class Requests:
    def __init__(self, world: ElasticWorld, run: Run) -> None:
        self.stop = self.for_good = self.save = False
        self.reported = -1  # The last round for which this rank has made its report.
        self._asked = -1  # The last round that it has asked to end early.
        self._driver = world._calls
        self._run = run
        self._token = trio.lowlevel.current_trio_token()

    def ask_for_average(self) -> None:
        self._asked = number = max(self._run.progress.round, self.reported + 1)
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._driver.request_sync, number)

    def ask_for_stop(self, *, for_good: bool = False) -> None:
        self.for_good |= for_good
        self.stop = True
        self.ask_for_average()

    def ask_for_save(self) -> None:
        self.save = True
        self.ask_for_average()

    def ends_early(self, round: int) -> bool:
        """Whether any rank has been heard to ask for that."""
        return max(self._asked, self._driver.highest_sync) >= round
