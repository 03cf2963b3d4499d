"""The message engine: everything between a communicator and the links. See docs/architecture.md.

Each layer imports only those below it:

    worlds/                            `Engine` and `Group`, which own all the rest
    messages/  collectives/  failure/  three subsystems that do not know each other
    protocols ... peer                 what those share: the peers, waiting, the lifecycle
    gpu/                               pieces of GPU arrays, beside a link
    links/                             frames to one peer and back
    causes, connection, contexts, frames
"""
