"""A rank's *monitor*: the thread that answers `nexus-trio status` and its kin.

    messages    what an operator's command and a monitor say to each other
    door        the thread, and the sockets on which it listens
    monitor     what it answers
    reading     a rank's calls and waits, as read from outside its event loop
    stacks      its threads and tasks
    curves      the history of a training run, in bounded memory

It only reads the engine, so it answers while the event loop is blocked. `_operator` asks it.
"""
