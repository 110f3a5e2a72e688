"""The calls that a winner can serve, and the winner as a kernel that the checker can run."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from conformance.draw import Case, Pairwise
from conformance.engine.forcing import ForcedConfig
from conformance.engine.remote import Locator
from conformance.engine.subject import Subject
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.op import OPS
from tuned_kernels.runtime.planning.introspection import first_call
from tuned_kernels.runtime.registry import HOME
from tuned_kernels.tuning.workload import Entry
from tuner.workloads.catalog import Target, catalog_of
from tuner.workloads.entries import tensors_of
from tuning_db.rows import Key, canonical_json

_CASES_PER_SIBLING = 8


class Scope(NamedTuple):
    """The calls whose keys have these parts. A part that is None may be anything.

    `widths` are the sizes of element that such a call may have, which spares drawing the others.
    """

    kin: str | None = None
    traits: str | None = None
    sizes: str | None = None
    widths: frozenset[int] = frozenset()

    @classmethod
    def lent_from(cls, key: Key, entry: Entry) -> Scope:
        """The entry's first step may take other dtypes than the step that the key is of."""
        named = filter(None, map(dtypes.parse, key.dtypes.split(",")))
        found = [*named, *(each.dtype for each in tensors_of(entry))]
        return cls(key.kin, key.traits, widths=frozenset(each.itemsize for each in found))

    def holds(self, key: Key) -> bool:
        pairs = zip(self, (key.kin, key.traits, key.sizes), strict=False)
        return all(wanted in (None, part) for wanted, part in pairs)

    @property
    def parts(self) -> set[tuple[object, ...]]:
        return _parts(self.kin, self.traits)

    def likeness(self, key: Key) -> int:
        """How many of its `parts` a key has."""
        return len(self.parts & _parts(key.kin, key.traits))


def _parts(kin: str | None, traits: str | None) -> set[tuple[object, ...]]:
    """Each trait and element size, with its place. Some traits list a word for each operand."""
    named = {"kin": kin} if kin else {}
    named |= json.loads(traits or "{}")
    return {
        (name, *numbered)
        for name, value in named.items()
        for numbered in enumerate(str(value).split(","))
    }


EVERY_CALL = Scope()


class Candidate(NamedTuple):
    """One configuration of an op, on the calls of a scope. It gets one verdict in a run."""

    target: Target | None
    module: str | None
    operation: str
    op: str
    variant: str
    config: str
    scope: Scope

    @classmethod
    def of(
        cls, target: Target | None, entry: Entry, forced: ForcedConfig, scope: Scope
    ) -> Candidate:
        """An op of ours answers to its own spec, even as a step of the entry's op."""
        module, operation = entry.module, entry.op
        if catalog_of(target).find(entry).is_ours:
            op = OPS[forced.op]  # Only its full name tells a formula from another of its name.
            module, operation = HOME, op.operation if op.is_built_in else op.name
        config = canonical_json(forced.config)
        return cls(target, module, operation, forced.op, forced.variant, config, scope)

    @property
    def locator(self) -> Locator:
        return Locator(Candidate.subject, (self,))

    @property
    def has_rivals(self) -> bool:
        """False for an op of ours that has one configuration, as many small steps do."""
        variants = OPS[self.op].variants.values() if self.module == HOME else None
        return not variants or sum(math.prod(map(len, x.space.values())) for x in variants) > 1

    def subject(self) -> Subject:
        whole = catalog_of(self.target).find(Entry(self.operation, {}, module=self.module))
        forced = ForcedConfig(self.op, self.variant, json.loads(self.config))
        # Our backward kernels are ops, with rows of their own.
        subject = replace(whole, forced=forced, grad=whole.grad and not whole.is_ours)
        if self.scope == EVERY_CALL:
            return subject

        def is_served(*args: Any, **kwargs: Any) -> bool:
            if not whole.claims(args, kwargs):
                return False
            try:
                call = first_call(whole.function, *args, **kwargs)
                if call is None or call.problem.is_empty:
                    return False
            except Exception:
                return False  # It is refused before any configuration is chosen.
            # Whether a later step runs the configuration is known only once the case has run.
            return call.op.name != self.op or (self.scope.holds(call.key) and forced.takes(call))

        offered = (*whole.dtypes, *whole.float8_dtypes)
        fitting = [each for each in offered if each.itemsize in self.scope.widths]
        return replace(subject, only=is_served, dtypes=fitting or whole.dtypes)

    def siblings(self) -> Iterator[Candidate]:
        """The other ops that run this variant of ours, to which dispatch may lend its row."""
        own = OPS[self.op]
        kind = _kind(own.variants[self.variant])
        for name, op in OPS.items():
            variant = op.variants.get(self.variant)
            if op.is_built_in and op is not own and variant and _kind(variant) == kind:
                yield self._replace(module=HOME, operation=op.operation, op=name)


def _kind(variant: Any) -> tuple[object, ...]:
    return type(variant), variant.sources


def ordinary(cases: Sequence[Case]) -> list[Case]:
    return [x for x in cases if x["layout"] != "far" and not x.keys() & {"invalid", "grad"}]


def alike(sibling: Subject, served: Sequence[Case]) -> list[Case]:
    """A sibling's cases with the dtypes, shapes and layouts of `served`, and values of its own."""
    by_dtype: dict[str, list[Case]] = {}
    for case in ordinary(served):
        if dtypes.parse(case["dtype"]) in sibling.dtypes:
            by_dtype.setdefault(case["dtype"], []).append(case)
    share, pick = -(-_CASES_PER_SIBLING // max(len(by_dtype), 1)), Pairwise(sibling.spec.name)
    return [
        sibling.draw(
            {name: x for name, x in case.items() if not name.endswith("values")}, pick
        ).case
        for cases in by_dtype.values()
        for case in cases[:: max(len(cases) // share, 1)][:share]
    ]
