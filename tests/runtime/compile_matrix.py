"""Which kernels to compile with which NVRTC, and for which card."""

import os
import sys
import zlib
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from as_card import as_card
from calls import usual_calls

from conformance.draw import Pairwise
from conformance.engine.forcing import ForcedFunction
from conformance.engine.groups import variants_of
from conformance.engine.trial import Trial
from conformance.layouts import LAYOUTS
from conformance.spec import family_of
from conformance.subjects import make_subject
from tuned_kernels.runtime.backends.cuda.nvrtc_library import Library
from tuned_kernels.runtime.cards import CARDS
from tuned_kernels.runtime.flags import deterministic_algorithms
from tuned_kernels.runtime.op import OPS
from tuned_kernels.runtime.planning.introspection import first_call
from tuned_kernels.runtime.registry import OPERATIONS
from tuned_kernels.runtime.sources import Kernel

CPU = torch.device("cpu")
TARGETS = {
    "a100": "sm_80",
    "rtx3090": "sm_86",
    "l4": "sm_89",
    "h100": "sm_90a",
    "b200": "sm_100",
    "rtx5090": "sm_120",
}


class Job(NamedTuple):
    op: str
    variant: str
    kernel: Kernel
    compiler: Library
    target: str

    def __str__(self):
        where = f"{self.compiler}, {self.target}"
        return f"{self.op}, {self.variant}, {where}: {self.kernel.expression}"


@cache
def compilers():
    """The oldest and the newest, which `make test` installs."""
    folder = Path(sys.prefix, "nvrtc")
    paths = [next((folder / each).rglob("libnvrtc.so.*"), None) for each in ("oldest", "newest")]
    if None in paths:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"`make test` fills {folder}")
    return [Library(str(path)) for path in paths]


def families():
    """The names of the operations that launch kernels, by family."""
    found = defaultdict(set)
    for op in OPS.values():
        found[family_of(op.operation)].add(op.operation)
    return found


def every_job(names):
    """The default of each variant, and of each usual call, in each cell that it can run in."""
    with as_card(CARDS["h100"], runs_ptx=True):
        usual = [call for call in usual_calls(names) if not call.problem.is_empty]
        takers = {}
        for call in usual:
            for variant in call.variants:
                takers.setdefault((call.op.name, variant), call)
        for name in sorted(names):
            takers |= _cases_that_take(name, variants_of(name, CPU) - takers.keys())
    wanted = [(call, variant) for (_, variant), call in takers.items()]
    wanted += [(call, None) for call in usual]
    jobs = {}
    for card, target in TARGETS.items():
        able = [x for x in compilers() if int(target[3:].rstrip("a")) in x.architectures()]
        with as_card(CARDS[card], runs_ptx=True):
            for call, variant in ((replace(call), variant) for call, variant in wanted):
                if variant is None or variant in call.variants:
                    choice = call.default(variant)
                    for launch in call.launches(choice):
                        for compiler in able:
                            job = Job(call.op.name, choice.variant, launch.kernel, compiler, target)
                            jobs.setdefault(job[2:], job)
    return list(jobs.values())


def spread(jobs):
    """One kernel of each op's variant in one cell, and each template in the matrix's corners.

    A kernel's cell follows from its own text, so that an edit elsewhere does not move it.
    """

    def rank(job):
        return zlib.crc32(f"{job.kernel.preamble}{job}".encode())

    def template(job):
        """A step that several variants borrow, such as a prefix sum, counts once."""
        variant = OPS[job.op].variants[job.variant]
        owner = type(variant) if job.kernel.source == variant.source else job.kernel.source
        return owner, job.kernel.name, job.compiler, job.target

    ranked = sorted(jobs, key=rank)
    chosen = {(job.op, job.variant, job.kernel.name): job for job in ranked}.values()
    oldest, newest = compilers()
    corners = (oldest, "sm_80"), (oldest, "sm_90a"), (newest, "sm_120")
    missing = {template(job): job for job in ranked if (job.compiler, job.target) in corners}
    for job in chosen:
        missing.pop(template(job), None)
    return [*chosen, *missing.values()]


def _cases_that_take(name, missing):
    """For each of those variants, the first call among the spec's cases that it takes."""
    subject, pick, found = make_subject(OPERATIONS[name]), Pairwise(name), {}
    for seed in range(500):
        if not missing:
            return found
        drawn = subject.draw({"seed": seed}, pick)
        out = drawn.out if drawn.out in LAYOUTS else None
        trial = Trial(subject.spec, drawn.arguments, CPU, seed=seed, strict=True, out=out)
        if drawn.deterministic or any(op != name for op, _ in missing):
            calls = _calls_made(subject, drawn, trial)
        else:
            first = first_call(subject.function, *trial.args, **trial.kwargs)
            is_later = first and first.op.name.startswith(f"{name}/")  # A helper op runs before it.
            calls = _calls_made(subject, drawn, trial) if is_later else filter(None, [first])
        for call in calls:
            for variant in call.variants if not call.problem.is_empty else ():
                if (call.op.name, variant) in missing:
                    missing.remove((call.op.name, variant))
                    found[call.op.name, variant] = call
    pytest.fail(f"no case takes {missing}")


def _calls_made(subject, drawn, trial):
    forcing = ForcedFunction(subject.function)
    with deterministic_algorithms() if drawn.deterministic else nullcontext():
        forcing(*trial.args, **trial.kwargs)
    return [call for call, _ in forcing.planned]
