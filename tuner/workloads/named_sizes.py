"""A launcher's call at other values of the sizes that its claims name, as `inputs=` does."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from conformance.engine.subject import Subject
from conformance.inference.matching import Match
from conformance.inference.specs import InferredSpec
from tuned_kernels.tuning.recording import entry_for
from tuned_kernels.tuning.workload import Entry
from tuner.workloads.entries import reshaped
from tuner.workloads.spelling import declared, spelling_of


class NamedSizes:
    def __init__(self, entry: Entry, subject: Subject, spec: InferredSpec) -> None:
        self._entry, self._function, self.signature = entry, declared(subject), spec.signature
        spelling = spelling_of(subject, entry.args)
        self.match = Match(spec.signature, *spelling.call(spelling.completed(entry.args)))

    @classmethod
    def of(cls, entry: Entry, subject: Subject) -> NamedSizes | None:
        """None unless the subject has patterns, and the call fits them."""
        spec = subject.spec
        found = cls(entry, subject, spec) if isinstance(spec, InferredSpec) else None
        return found if found and found.match.fits else None

    def at(self, sizes: Mapping[str, int]) -> Entry:
        resized = entry_for(self._entry.op, self._function, *self.match.at(sizes, reshaped))
        return replace(self._entry, args=resized.args)
