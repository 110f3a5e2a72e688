"""The checker finds the bug in a Triton softmax that passes `assert_close`. Needs a GPU.

python examples/triton_softmax.py
"""

import torch
import triton
import triton.language as tl

import conformance


@triton.jit
def softmax_kernel(out, x, row_stride, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    # The bug: this takes the columns to be next to each other.
    values = tl.load(x + row * row_stride + columns, mask=inside, other=-float("inf"))
    values = values.to(tl.float32)
    exponentials = tl.exp(values - tl.max(values, axis=0))
    tl.store(out + row * width + columns, exponentials / tl.sum(exponentials, axis=0), mask=inside)


def softmax(x, dim):
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    rows, width = x.shape
    if out.numel():
        softmax_kernel[(rows,)](out, x, x.stride(0), width, BLOCK=triton.next_power_of_2(width))
    return out


def fixed_softmax(x, dim):
    return softmax(x if x.stride(1) == 1 and not x.is_neg() else x.resolve_neg().contiguous(), dim)


def rows_that_fit_a_block(x, dim):
    return x.ndim == 2 and dim in (1, -1) and x.shape[1] <= 4096


if __name__ == "__main__":
    x = torch.randn(64, 1024, device="cuda")
    torch.testing.assert_close(softmax(x, -1), torch.softmax(x, -1))
    print("assert_close passes.\n")

    claims = {"dtypes": [torch.float32, torch.float16], "only": rows_that_fit_a_block}
    try:
        conformance.check(softmax, like="softmax", **claims)
    except conformance.Failure as failure:
        print(failure, end="\n\n")
    else:
        raise SystemExit("the checker missed the bug")
    print(conformance.check(fixed_softmax, like="softmax", **claims))
