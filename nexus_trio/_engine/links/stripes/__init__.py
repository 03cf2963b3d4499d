"""One link that runs over several others, its *paths*.

    link     `StripedLink`: numbers the frames, spreads them, and puts them in order again
    path     one path's queue, and what the sender has learnt of its speed

**Order.** Each frame has a number. The receiver takes whatever comes on any path, so that no path
waits for another, and keeps a copy until the frame's turn has come.

**Memory.** The receiver's *reports* say how much it has released, and the sender stays within a
window of that. So neither end holds more than the window.

**Speed.** They also say how much has come on each path, and take the *usual route*, on which they
wait behind no data. From them the sender has each path's rate and its queue, and gives a frame to
the path on which it should arrive first. A slow path thus gets a frame only when it would be
through with it before the fast ones are.

**Failure.** Twice a second each end reports on every route. One that stays silent while another is
heard has been cut, and the link fails. A peer that is silent on all may only be computing.
"""

from .link import open_striped_link

__all__ = ["open_striped_link"]
