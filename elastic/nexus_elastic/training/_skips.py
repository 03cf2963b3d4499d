"""Tells one bad batch, whose update is skipped, from a run that has ceased to learn."""

import msgspec
from msgspec.structs import replace

_MOST_AT_THE_END = 2
_NAMED = 3


class Blame(msgspec.Struct, frozen=True, array_like=True):
    """Whose batches have spoilt an update."""

    text: str
    indices: tuple[int, ...]


class Skips(msgspec.Struct, frozen=True, array_like=True):
    """The updates since the last that was made: the group's under `Sync`, and else one rank's."""

    has_learnt: bool = False
    bad: int = 0  # Their gradient was not sound.
    empty: int = 0  # The program gave all their batches the weight 0.
    blames: tuple[Blame, ...] = ()  # For the first of them.

    def after_update(self) -> "Skips":
        return Skips(has_learnt=True)

    def after_bad(self, blame: Blame) -> "Skips":
        return replace(self, bad=self.bad + 1, blames=(*self.blames, blame)[:_NAMED])

    def after_empty(self, blame: Blame) -> "Skips":
        """A program may pass over any number of batches before it begins."""
        if not self.has_learnt:
            return self
        return replace(self, empty=self.empty + 1, blames=(*self.blames, blame)[:_NAMED])

    def is_hopeless(self, most: int, *, is_end: bool, has_learnt: bool) -> bool:
        if is_end and self.bad > (min(most, _MOST_AT_THE_END) if has_learnt else 0):
            return True
        return self.bad + self.empty > most

    def explain(self) -> str:
        why = "their gradient was not finite" if self.bad else "their weight was 0"
        return (
            f"{self.bad + self.empty} updates in a row have been skipped, since {why}. The first "
            f"came from {'; then '.join(each.text for each in self.blames)}. Either these samples "
            "are bad, or the model has diverged. No checkpoint has been written since."
        )
