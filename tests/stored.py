"""Rows for tests to store."""

from dataclasses import replace

from tuned_kernels.runtime.planning.introspection import capture
from tuning_db.rows import Gpu, Key, Row, canonical_json

H100 = Gpu("NVIDIA H100 80GB HBM3", "sm_90", 132)


def some_row(number=0, **changes):
    key = Key("relu", "float32", "test/1:4", "{}", canonical_json({"elements": number + 1}))
    row = Row(
        gpu=H100,
        key=key,
        variant="packed",
        config={"threads": 128, "unroll": 2},
        lends=True,
        source_hash="0" * 16,
        toolchain="nvrtc 13.0",
        time_us=10.0,
        default_us=12.5,
        torch_us=20.0,
        roof_us=9.0,
        call={"op": "relu", "args": {"input": {"shape": [number + 1], "dtype": "float32"}}},
        tuned_at="2026-01-01T00:00:00.000Z",
    )
    return replace(row, **changes)


def winner_for(function, *args, **changes):
    """A current row for this very call."""
    call = capture(function, *args)
    variant = changes.get("variant", "packed")
    own = {"gpu": call.backend.gpu, "key": call.key, "source_hash": call.op.source_hash(variant)}
    return some_row(**{**own, **changes})
