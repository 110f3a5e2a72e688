"""Every variant compiles well for every architecture, with the oldest NVRTC and the newest.

That needs no GPU. `--depth full` compiles the whole matrix, which takes over ten times as long.
"""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from compile_matrix import TARGETS, compilers, every_job, families, spread
from spills import ALLOWED_BYTES

from conformance.pytest_support.suites import Settings
from tuned_kernels.runtime.backends.building import core_count
from tuned_kernels.runtime.backends.cuda import nvrtc, nvrtc_library

pytestmark = pytest.mark.slow

_USUAL_LINE = re.compile(
    r"ptxas info\s*: (\d+ bytes gmem|Compiling entry|Function properties|Used \d+|Compile time)"
    r"|ptxas\s+\. "
)


def complaints(job):
    compiled = nvrtc.compile_verbosely(job.compiler, job.kernel, job.target)
    assert compiled.image.startswith(b"\x7fELF")
    lines = compiled.log.splitlines()
    found = [line for line in lines if line.startswith("ptxas") and not _USUAL_LINE.match(line)]
    spilt = max(map(int, re.findall(r"(\d+) bytes spill stores", compiled.log)))
    if spilt > (allowed := ALLOWED_BYTES.get(job.op) or ALLOWED_BYTES.get(job.kernel.name, 0)):
        found.append(f"it spills {spilt} bytes, and spills.py allows {allowed}")
    return found


@pytest.mark.parametrize("family", families())
def test_every_variant_compiles_with_no_loss_of_speed(family, request):
    names = families()[family]
    jobs = every_job(names)
    assert {job.target for job in jobs} == set(TARGETS.values())
    if Settings.of(request.config).depth != "full":
        jobs = spread(jobs)
    with ThreadPoolExecutor(core_count()) as pool:
        found = list(zip(jobs, pool.map(complaints, jobs), strict=True))
    assert [f"{job}: {line}" for job, lines in found for line in lines] == []


def test_the_oldest_compiler_is_the_oldest_that_we_accept():
    oldest, newest = compilers()
    assert oldest.version == nvrtc_library.OLDEST < newest.version


def test_a_serialised_wgmma_and_an_unlisted_spill_are_noticed(monkeypatch):
    jobs = [job for job in every_job({"mm"}) if job.compiler is compilers()[0]]
    job = next(job for job in jobs if job.variant == "wgmma")
    assert not complaints(job)
    flatten = nvrtc.flatten
    monkeypatch.setattr(nvrtc, "flatten", lambda path: flatten(path).replace("totals = {};", ""))
    assert "C7515" in complaints(job)[0]

    job = next(job for job in jobs if job.variant == "registers")
    monkeypatch.setattr(nvrtc, "flatten", lambda path: flatten(path).replace(", BLOCKS)", ", 8)"))
    assert "spills.py allows" in complaints(job)[0]
