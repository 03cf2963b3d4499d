"""The lifelines between the members of an elastic world that share a host.

Whatever transport carries their link, these are Unix sockets. No proxy can stand between the two
ends of one, so its end is the kernel's own word that the process has ended.
"""

from .._config.plugin import API_VERSION
from .._config.settings import Config
from .._transport import Traits
from .._unix import UnixSockets

LOCAL = "a local socket"  # In place of a transport's name.


class LocalSockets(UnixSockets):
    api_version = API_VERSION
    traits = Traits(same_host=True, lifeline=True)

    def __init__(self, config: Config) -> None:
        pass
