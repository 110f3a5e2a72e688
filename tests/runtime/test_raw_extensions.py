"""`load_inline` on the emulator. A build takes many seconds, so one extension serves most tests."""

import pytest
import torch

import tuned_kernels as kernels
from tuned_kernels.raw.emulator.host_rewriting import RewrittenExtension
from tuned_kernels.raw.observing import observing_launches

CUDA = """#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
#include <cuda_runtime.h>
#include <vector>
#define CHECK_CUDA(x) TORCH_CHECK(x.type().is_cuda(), #x " must be a CUDA tensor")

template <typename scalar_t, int BLOCK>
__global__ void scale_kernel(const scalar_t* x, const scalar_t* bias, scalar_t* out, float a,
                             int n) {
  int i = blockIdx.x * BLOCK + threadIdx.x;
  if (i < n) out[i] = a * x[i] + (bias ? bias[i] : scalar_t(OFFSET));
}

torch::Tensor scale(torch::Tensor x, double a, int64_t extra) {
  CHECK_CUDA(x);
  TORCH_CHECK(x.device().is_cuda() && x.device().type() == torch::kCUDA && a != 0, "a is zero");
  const at::cuda::OptionalCUDAGuard guard(device_of(x));
  auto out = torch::empty(x.sizes(), torch::dtype(x.scalar_type()).device(torch::kCUDA));
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "scale", [&] {
    scale_kernel<scalar_t, 64><<<x.numel() + 63 >> 6, 64, 0, at::cuda::getCurrentCUDAStream()>>>(
        x.contiguous().data_ptr<scalar_t>(), (scalar_t*)NULL, out.data_ptr<scalar_t>(), a,
        x.numel() + extra);
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return out;
}

__constant__ float weights[2];

__global__ void sum_kernel(torch::PackedTensorAccessor32<float, 2, torch::RestrictPtrTraits> x,
                           const int* rows, float* total, const float* unused) {
  extern __shared__ float row[];
  row[threadIdx.x] = x[rows[blockIdx.y]][threadIdx.x] * weights[blockIdx.y];
  __syncthreads();
  atomicAdd(total, row[blockDim.x - 1 - threadIdx.x]);
  if (*total > fminf(1e6f, FLT_MAX)) asm("bar.sync 1;");
}

float weighted_sum(const torch::Tensor& x, std::vector<int> rows) {
  float both[] = {1, 10}, *total, result;
  cudaMemcpyToSymbol(weights, both, sizeof both);
  cudaMalloc(&total, sizeof(float));
  cudaMemset(total, 0, sizeof(float));
  auto on_gpu = torch::from_blob(rows.data(), {2}, torch::kInt).cuda();
  if (x.numel()) sum_kernel<<<dim3(1, 2), x.size(1), x.size(1) * sizeof(float)>>>(
      x.packed_accessor32<float, 2, torch::RestrictPtrTraits>(), on_gpu.data_ptr<int>(), total,
      NULL);
  cudaMemcpy(&result, total, sizeof(float), cudaMemcpyDeviceToHost);
  cudaFree(total);
  return result;
}"""
HOST = [
    "torch::Tensor scale(torch::Tensor x, double a, int64_t extra);",
    "float weighted_sum(const torch::Tensor& x, std::vector<int> rows);",
]


@pytest.mark.slow
def test_an_extension_runs_on_cpu_tensors_and_its_faults_are_named():
    module = kernels.load_inline(
        *("mine", HOST, CUDA),
        functions=["scale", "weighted_sum"],
        extra_cflags=[""],
        extra_cuda_cflags=["-O3", "-D OFFSET=1", "-gencode arch=compute_80,code=sm_80"],
        device="cpu",
    )
    x = torch.arange(200.0).view(20, 10)
    for dtype in (torch.float16, torch.float32, torch.float64):
        assert torch.equal(module.scale(x.T.to(dtype), 2, 0), 2 * x.T.to(dtype) + 1)
    assert module.weighted_sum(x[:, ::2], [3, 0]) == x[3, ::2].sum() + 10 * x[0, ::2].sum()

    with observing_launches((seen := []).append):
        out = module.scale(x, 2, -100)
    halves = ([range(each.data_ptr(), each.data_ptr() + 400)] for each in (x, out))
    assert seen == [("scale_kernel<scalar_t, 64>", *halves)]

    with pytest.raises(RuntimeError, match="a is zero"):
        module.scale(x, 0, 0)
    with pytest.raises(kernels.KernelFault, match=r"800 of x.contiguous\(\).*\nat cuda.cu:12: if"):
        module.scale(x, 2, 1)
    with pytest.raises(kernels.NotEmulated, match=r"PTX `bar.sync 1`\nat cuda.cu:37"):
        module.weighted_sum(x * 1e6, [0, 1])
    with pytest.raises(ValueError, match="sum_kernel: block is"):
        module.weighted_sum(torch.ones(2, 2000), [0, 1])
    assert module.weighted_sum(x, [0, 0]) == 11 * 45


@pytest.mark.slow
def test_a_library_that_the_emulator_lacks_is_named():
    with pytest.raises(kernels.NotEmulated, match=r"cuda.cu:2:.*cublas_v2.h"):
        kernels.load_inline("blas", "", "\n#include <cublas_v2.h>", device="cpu")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"functions": ['f", g); //']}, "must be identifiers"),
        ({"function": ["f"]}, "no argument 'function'"),
        ({"device": "tpu"}, "device must be"),
        ({"is_python_module": False}, "only Python modules"),
    ],
)
def test_a_wrong_argument_is_refused_before_any_build(options, words):
    with pytest.raises((TypeError, ValueError, kernels.NotEmulated), match=words):
        kernels.load_inline("mine", "", "", **{"device": "cpu"} | options)


@pytest.mark.parametrize(
    ("code", "tensor"),
    [
        ("f(a, (float*)x.data_ptr())", "x"),
        ("(float*)(x + y).data_ptr()", "(x + y)"),
        ("return (x).data_ptr()", "(x)"),
        ("p = c ? all[i + 1].view({2, 3}).data_ptr<T>() : q", "all[i + 1].view({2, 3})"),
        ("n > std::get<0>(pair).data<int>()[0]", "std::get<0>(pair)"),
        ("p = this->bias.value().const_data_ptr()", "this->bias.value()"),
        ("p = &bias->data_ptr<T>()[1]", "bias"),
    ],
)
def test_the_tensor_whose_address_is_taken_is_found(code, tensor):
    assert f'noted("{tensor}",' in RewrittenExtension(f'# 1 "k.cu"\n; {code};').text
