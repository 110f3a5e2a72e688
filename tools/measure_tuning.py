"""What the shipped winners are worth: `python -m tools.measure_tuning`.

Their gain over the defaults, and how often two GPUs disagree, come from the rows alone. With a GPU
it also tunes 20 sizes that have no row, and races each winner against what dispatch lends.
"""

import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple
from unittest import mock

import torch

from conformance.engine.forcing import ForcedConfig
from tuned_kernels.tuning.workload import Entry, file_text
from tuner.measure.worker import TimingWorker
from tuner.usual_calls.writing import entry, half, indices, single
from tuner.workloads import entries
from tuning_db import lookup, store
from tuning_db.rows import Row

# The sizes of models that the built-in workload does not have.
UNTUNED = [
    entry("linear", half(4, 3584), half(18944, 3584)),
    entry("linear", half(128, 2048), half(8192, 2048)),
    entry("linear", half(2048, 5120), half(5120, 5120)),
    entry("linear", half(3000, 8192), half(2048, 8192)),
    entry("linear_act", half(2048, 1280), half(5120, 1280), half(5120), "gelu"),
    entry("bmm", half(64, 512, 64), half(64, 512, 64).mT),
    entry("conv2d", half(32, 256, 14, 14), half(256, 256, 3, 3), padding=1),
    entry("conv2d", half(32, 192, 28, 28), half(192, 1, 7, 7), half(192), padding=3, groups=192),
    entry("rms_norm", half(2048, 2048), (2048,), half(2048)),
    entry("add_rms_norm", half(4096, 8192), half(4096, 8192), (8192,), half(8192)),
    entry("layer_norm", half(16384, 1536), (1536,), half(1536), half(1536)),
    entry("softmax", half(65536, 512), -1),
    entry("cross_entropy", half(4096, 65536), indices(4096)),
    entry("silu_mul", half(2048, 18944), half(2048, 18944)),
    entry("rope", half(1, 2048, 28, 128).transpose(1, 2), *half(2, 2048, 128)),
    entry("embedding", indices(2048), half(151_936, 2048)),
    entry("sum", half(4096, 2048), 0),
    entry("cumsum", single(4096, 16384), 1),
    entry("topk", single(64, 65536), 40),
    entry("sort", single(4096, 2048)),
]


class Race(NamedTuple):
    source: str
    lent_us: float
    default_us: float
    tuned_us: float


def gains(rows: Sequence[Row]) -> list[float]:
    """The default's time over the winner's."""
    return [row.default_us / row.time_us for row in rows if row.default_us]


def disagreement(ours: Sequence[Row], theirs: Sequence[Row]) -> tuple[int, int, int]:
    """How many keys two GPUs share, and how many of them differ in variant, or in any way."""
    winners = {row.key: row for row in theirs}
    pairs = [(row, winners[row.key]) for row in ours if row.key in winners]
    variants = sum(a.variant != b.variant for a, b in pairs)
    return (
        len(pairs),
        variants,
        sum((a.variant, a.config) != (b.variant, b.config) for a, b in pairs),
    )


def races(calls: Sequence[Entry], device: torch.device, folder: Path) -> Iterator[Race]:
    """For each call: what dispatch lends it, its default, and its own winner, timed by turns."""
    workload, tuned = folder / "untuned.jsonl", folder / "tuned.db"
    workload.write_text(file_text(calls))
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else "emulated"
    options = ["--gpu", gpu, "--workload", str(workload), "--db", str(tuned), "--budget", "600"]
    subprocess.run([sys.executable, "-m", "tuner", *options], check=True)
    winners, timer = {row.key: row for row in store.read(tuned)}, TimingWorker(None, device)
    for call in calls:
        with mock.patch.dict(os.environ, KERNELS_DB=str(folder / "none.db")):
            (space,) = timer.open(call)
        key = space.info.key
        rivals = space.incumbent, space.first[0], winners[key]
        final = timer.race(
            call, [ForcedConfig(key.op, each.variant, dict(each.config)) for each in rivals]
        )
        yield Race(space.incumbent.source, *final.times_us)


def print_rows(rows: Sequence[Row]) -> None:
    by_gpu: dict[str, list[Row]] = {}
    for row in rows:
        by_gpu.setdefault(row.gpu.name, []).append(row)
    for gpu, own in by_gpu.items():
        kernels = [row for row in own if row.variant != "vendor"]
        for label, found in (("keys", gains(own)), ("won by our kernels", gains(kernels))):
            print(
                f"{gpu}, {len(found)} {label}: tuning gains {geometric_mean(found):.3f}× in the "
                f"geometric mean, {median(found):.3f}× in the median and at most {max(found):.2f}×"
            )
    for one, other in itertools.combinations(by_gpu, 2):
        shared, variants, winners = disagreement(by_gpu[one], by_gpu[other])
        print(f"{one} and {other}: of {shared} keys, {winners} differ, {variants} in the variant")


def print_races(calls: Sequence[Entry], found: Sequence[Race]) -> None:
    print(f"{'lent µs':>10}{'default µs':>12}{'tuned µs':>10}  {'source':<10}call")
    for call, race in zip(calls, found, strict=True):
        times = f"{race.lent_us:>10.1f}{race.default_us:>12.1f}{race.tuned_us:>10.1f}"
        print(f"{times}  {race.source:<10}{entries.summary(call)}")
    lent = geometric_mean(race.lent_us / race.tuned_us for race in found)
    default = geometric_mean(race.default_us / race.tuned_us for race in found)
    print(f"Against tuning, dispatch loses {lent - 1:.1%} and the defaults {default - 1:.1%}.")


if __name__ == "__main__":
    if not (shipped := lookup.shipped_rows()):
        sys.exit(f"There are no rows in {lookup.SHIPPED}.")
    print_rows(shipped)
    if torch.cuda.is_available():
        with tempfile.TemporaryDirectory() as folder:
            print_races(UNTUNED, list(races(UNTUNED, torch.device("cuda", 0), Path(folder))))
