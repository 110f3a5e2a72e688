"""The checker finds two bugs in a CuPy `RawKernel` that passes `assert_close`. Needs a GPU.

python examples/cupy_relu.py
"""

import cupy
import torch

import conformance

SOURCE = r"""
extern "C" __global__ void relu(float* out, const float* x, long long count) {
  const long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (i < count) out[i] = FORMULA;
}
"""
# The first bug: fmaxf turns NaN into zero, and subnormals too, as CuPy compiles with --ftz.
with_fmaxf = cupy.RawKernel(SOURCE.replace("FORMULA", "fmaxf(x[i], 0.0f)"), "relu")
by_sign_bit = cupy.RawKernel(
    SOURCE.replace("FORMULA", "__float_as_int(x[i]) < 0 && !isnan(x[i]) ? 0.0f : x[i]"), "relu"
)


def launch(kernel, x):
    x = x.resolve_neg().contiguous()
    out = torch.empty_like(x)
    if count := x.numel():
        kernel(((count + 255) // 256,), (256,), (out.data_ptr(), x.data_ptr(), count))
    return out


def relu(x):
    return launch(with_fmaxf, x)


def relu_on_cupys_stream(x):
    # The second bug: CuPy launches on its own current stream, which is not torch's.
    return launch(by_sign_bit, x)


def fixed_relu(x):
    stream = torch.cuda.current_stream(x.device)
    with cupy.cuda.Device(x.device.index), cupy.cuda.Stream.from_external(stream):
        return launch(by_sign_bit, x)


if __name__ == "__main__":
    x = torch.randn(64, 1024, device="cuda")
    for buggy in (relu, relu_on_cupys_stream):
        torch.testing.assert_close(buggy(x), torch.relu(x))
        print(f"assert_close passes {buggy.__name__}.\n")
        try:
            conformance.check(buggy, like="relu", dtypes=[torch.float32])
        except conformance.Failure as failure:
            print(failure, end="\n\n")
        else:
            raise SystemExit("the checker missed the bug")
    print(conformance.check(fixed_relu, like="relu", dtypes=[torch.float32]))
