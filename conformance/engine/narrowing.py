"""Finding cases that a partial kernel takes, so that it is still checked on many."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from conformance.draw import Case, Draw
from conformance.engine.subject import CARRIED, Subject

# Sizes that kernels are written for: powers of two, and the widths of common models.
_ROUND_SIZES = (
    *(64, 1024, 128, 256, 4096, 16, 768, 512, 2048, 32),
    *(8192, 3072, 1280, 1536, 2560, 5120, 7168, 11008, 14336, 16384),
)
_LARGEST_SQUARE = 128


class Narrowing:
    """Learns which features a kernel declines, and moves declined cases towards an accepted one."""

    def __init__(self, subject: Subject, seed: str) -> None:
        self._subject, self._random = subject, random.Random(seed)
        self._seen: dict[bool, Counter[tuple[str, str]]] = {True: Counter(), False: Counter()}

    def learn(self, case: Case, *, accepted: bool) -> None:
        self._seen[accepted].update((name, repr(label)) for name, label in case.items())

    def guesses(self, pins: Case, count: int) -> Iterator[Case]:
        """Cases with these pins that a narrow kernel might take, the most ordinary first."""
        for number in range(count):
            rounds, turn = divmod(number, len(_ROUND_SIZES))
            pick = partial(self._ordinary, size=_ROUND_SIZES[turn], daring=min(rounds / 10, 0.6))
            yield self._subject.draw({**pins, "seed": number}, pick).case

    def _ordinary(
        self, draw: Draw, name: str, labels: Sequence[Any], *, size: int, daring: float
    ) -> Any:
        """A round size or the simplest option, but with probability `daring`, any option."""
        if name == "dtype" or self._random.random() < daring:
            return self._random.choice([label for label in labels if label != "far"])
        if name not in draw.least_sizes:
            return labels[0]
        is_first = len(draw.least_sizes) == 1
        return size if is_first or size <= _LARGEST_SQUARE else labels[0]

    def repairs(self, case: Case, accepted: Case) -> Iterator[Case]:
        """The case with more and more of its features as in `accepted`, likeliest culprit first."""
        differing = [
            name
            for name in {**accepted, **case}
            if name not in CARRIED and repr(case.get(name)) != repr(accepted.get(name))
        ]
        self._random.shuffle(differing)
        differing.sort(key=lambda name: self._acceptance(name, case.get(name)))
        # Values are seldom why a case is declined, and most often why it would fail.
        differing.sort(key=lambda name: name.endswith("values"))
        wanted, last = dict(case), case
        for name in differing:
            wanted.pop(name, None)
            wanted.update({name: accepted[name]} if name in accepted else {})
            if (repaired := self._subject.draw(wanted).case) != last:
                yield (last := repaired)

    def _acceptance(self, name: str, label: object) -> float:
        accepted, declined = (self._seen[each][name, repr(label)] for each in (True, False))
        return (accepted + 0.1) / (accepted + declined + 1)
