"""A pool of workers whose members come and go.

    member       `open_pool`: a worker and a submitter, in an elastic world that looks after itself
    client       `open_pool_client`: a submitter alone
    executor     `submit` and `map`, which both offer
    submitter    places a process's tasks with workers, and places them again after a death
    visit        a worker as a submitter knows it, and the tasks that are with it
    backlog      the tasks that wait for a worker
    worker       runs tasks
    slots        bounds how many at once
    messages     what a submitter and a worker say to each other

Theory of operation
-------------------

**Nobody is in charge.** A task stays in the process that has submitted it until a worker has room,
and that process keeps it until it has the result. So a worker's death loses nothing, and a
submitter's death takes only its own tasks with it.

**Visits.** A visit is a remote call that takes one of a worker's slots for one batch of tasks. A
submitter that believes a slot to be free just sends the batch, and gets it back if it was wrong.
Otherwise it *knocks*, at every worker, and the first that says it is ready gets the next batch.
Knocks are answered in order, so submitters share the workers evenly.

**Batches.** A visit costs as much as hundreds of empty tasks, so a batch has as many as should take
some milliseconds. That is only a guess. After a short slice of time the worker reports what it has,
and gives back what it has not begun. So no task waits long behind a slow one.

**Deaths.** A death counts against all tasks that the worker had, and any of them may have caused
it. They go again only to a worker that has just answered a knock, so workers that die together
count once. A task's last run is alone on its worker, so that it cannot fail for another's fault.
One that has seen two deaths is kept away from its submitter, and from the last member to serve it.

**Draining.** A submitter *watches* each worker, by a remote call that stays open. A worker that is
to leave says so there, and each submitter hangs up once its visits to that worker have ended. When
all have, no task is on its way, and none has had to run twice. A member first finishes those of its
calls that only such workers serve, so a signal to the whole pool loses no work.
"""

from .client import open_pool_client
from .executor import Executor
from .member import Pool, open_pool

__all__ = ["Executor", "Pool", "open_pool", "open_pool_client"]
