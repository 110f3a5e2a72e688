"""wgmma names each of up to 128 registers in its text, which no template can spell."""

from __future__ import annotations

import torch

from tuned_kernels.runtime.tensor_maps import LINE_BYTES

_PTX_TYPES = {
    torch.float32: "tf32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
}


def wgmma(
    types: tuple[torch.dtype, torch.dtype], columns: int, by_depth: tuple[bool, bool] = (True, True)
) -> str:
    """The C++ type `Mma`, whose `multiply` makes 64 × `columns` totals of 32 bytes of depth."""
    count, depth = columns // 2, LINE_BYTES // types[0].itemsize
    spelled = ".".join(_PTX_TYPES[each] for each in types)
    turns = "".join(f", {int(not each)}" for each in by_depth) * (types[0].itemsize == 2)
    names = ", ".join(f"%{number}" for number in range(count))
    registers = ", ".join(f'"+f"(totals[{number}])' for number in range(count))
    return f"""struct Mma {{
      static constexpr int COLUMNS = {columns}, DEPTH = {depth};
      static constexpr bool A_BY_DEPTH = {int(by_depth[0])}, B_BY_DEPTH = {int(by_depth[1])};
      static INLINE void multiply(Array<float, {count}>& totals, u64 a, u64 b, u32 adds) {{
        asm volatile("{{ .reg .pred adds; setp.ne.u32 adds, %{count + 2}, 0; "
            "wgmma.mma_async.sync.aligned.m64n{columns}k{depth // 4}.f32.{spelled} {{{names}}}, "
            "%{count}, %{count + 1}, adds, 1, 1{turns}; }}"
            : {registers} : "l"(a), "l"(b), "r"(adds));
      }}
    }};"""
