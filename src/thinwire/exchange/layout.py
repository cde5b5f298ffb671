"""Where each parameter's bits lie on the wire, and how they are cut into buckets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from thinwire._utils.hashing import hash_json
from thinwire.kernels import words_for

BUCKET_WORDS = 2**19  # 4 MiB of ballots: packing less is too quick to be worth hiding
STREAMED_BUCKET_WORDS = 2**12  # 32 KiB: below that, starting a collective costs more than hiding it saves
MAX_BUCKETS = 8


@dataclass(frozen=True)
class Bucket:
    """Consecutive parameters that travel together. Each starts on a word of its own."""

    starts: dict[int, int]  # a parameter's index, and its first word in the bucket
    words: int
    position: int  # of its first word in the whole model


class Layout:
    """A word's position depends on the parameters' sizes alone, and so does the result of a vote.

    Args:
        arrivals: the parameters' indices in the order in which a backward pass ends their gradients.
            With it the layout is *streamed*: its buckets are smaller, and in that order.
    """

    def __init__(self, sizes: Sequence[int], arrivals: Sequence[int] | None = None) -> None:
        self.parameters, self.is_streamed = len(sizes), arrivals is not None
        self.fingerprint = hash_json([list(sizes), arrivals])
        words = [words_for(size) for size in sizes]
        target = max(
            STREAMED_BUCKET_WORDS if self.is_streamed else BUCKET_WORDS, sum(words) // MAX_BUCKETS + 1
        )
        if arrivals is None:
            self.buckets = _cut(words, lambda _, held: held >= target)
            return
        # The words that are final by the time that a parameter's are. Unused ones come last.
        times = dict.fromkeys(range(len(words)), sum(words))
        times.update(zip(arrivals, accumulate(words[index] for index in arrivals), strict=True))

        def ends_before(index: int, held: int) -> bool:
            # A jump in time, as between two parameter groups, would hold back all that came before it.
            is_jump = abs(times[index] - times[index - 1]) > 2 * target
            return held >= target or (is_jump and 4 * held >= target)

        self.buckets = sorted(
            _cut(words, ends_before), key=lambda bucket: max(map(times.__getitem__, bucket.starts), default=0)
        )


def _cut(words: list[int], ends_before: Callable[[int, int], bool]) -> list[Bucket]:
    buckets = []
    starts: dict[int, int] = {}
    position = held = 0
    for index, count in enumerate(words):
        if starts and ends_before(index, held):
            buckets.append(Bucket(starts, held, position))
            starts, held, position = {}, 0, position + held
        starts[index] = held
        held += count
    # Even with no parameters there is one bucket, to carry the header.
    return [*buckets, Bucket(starts, held, position)]
