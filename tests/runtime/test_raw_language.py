"""The parts of CUDA C++ that the emulator runs, and how it refuses the rest."""

import random
import signal

import pytest
import torch

import tuned_kernels as kernels
from tuned_kernels.raw import gpu
from tuned_kernels.raw.emulator import kernels as emulated
from tuned_kernels.raw.emulator import toolchain
from tuned_kernels.raw.emulator.host_rewriting import RewrittenExtension
from tuned_kernels.raw.emulator.rewriting import Rewritten
from tuned_kernels.raw.signature import parameters_of
from tuned_kernels.raw.source import Source


def kernel_of(body, parameters="float* out", before="", options=()):
    """The body starts on line 3."""
    return kernels.RawKernel(
        f"{before}\n__global__ void k({parameters}) {{\n{body}\n}}", "k", options
    )


def run(body, *, threads=1, size=1, **how):
    out = torch.zeros(size)
    kernel_of(body, **how)(1, threads, (out,))
    return out.tolist()


@pytest.mark.parametrize(
    ("header", "name", "dtype"),
    [
        ("fp16", "__half", torch.float16),
        ("bf16", "__nv_bfloat16", torch.bfloat16),
        ("fp8", "__nv_fp8_e4m3", torch.float8_e4m3fn),
        ("fp8", "__nv_fp8_e5m2", torch.float8_e5m2),
    ],
)
def test_small_floats_convert_as_torchs_do(header, name, dtype, device):
    body = "int i = blockIdx.x * 256 + threadIdx.x; wide[i] = float(all[i]); small[i] = T(x[i]);"
    before = f"#include <cuda_{header}.h>\ntypedef {name} T;"
    kernel = kernel_of(body, "const T* all, float* wide, const float* x, T* small", before)
    bits = torch.arange(1 << 16).to({1: torch.uint8, 2: torch.int16}[dtype.itemsize])
    every = bits.view(dtype).to(device)
    # Every value, every tie between neighbours, and the floats on both sides of the ties.
    ties = (every.double() / 2 + every.double().roll(1) / 2).float()
    for x in (every.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), ties * 1e3):
        wide, small = torch.empty_like(x), torch.empty_like(every)
        kernel(256, 256, (every, wide, x, small))
        most = torch.finfo(dtype).max if dtype.itemsize == 1 else torch.inf  # These saturate.
        for got, expected in ((wide, every), (small.float(), x.clamp(-most, most).to(dtype))):
            torch.testing.assert_close(got, expected.float(), rtol=0, atol=0, equal_nan=True)


def test_intrinsics_at_their_edges(device):
    expected = {
        "__half2float(__float2half_rz(1e6f))": 65504,
        "__half2float(__float2half_ru(1e-10f))": 2**-24,
        "__half2float(__float2half_rd(-1.0001f))": -1 - 2**-10,
        "float(__hfma(half(2048), half(1), half(1)))": 2048,
        "__low2float(__hmax2(__floats2half2_rn(NAN, 1), __floats2half2_rn(2, 0)))": 2,
        "__half2int_rn(half(2.5f))": 2,
        "__float2int_rz(out[0] + 3e9f)": 2**31 - 1,
        "__float2uint_rd(out[0] - 1)": 0,
        "__float2int_rn(out[0] / out[0])": 0,
        "min(-1, 1u)": 1,
        "max(NAN, 1.0f)": 1,
        "__clz(0) + __ffs(8) + __popc(7)": 39,
        "__brev(1)": 2**31,
        "__byte_perm(0x33221100, 0x77665544, 0x7531)": 0x77553311,
        "__dp4a(0x01ff0203, 0x02020202, 1)": 11,
        "__umulhi(1u << 31, 6)": 3,
        "sinpif(3) + cospif(1)": -1,
        "1 / float(__hmax(half(0.f), half(-0.f))) > 1 / float(__hmin(half(0.f), half(-0.f)))": 1,
        "sizeof(pow(2.0f, 2))": 4,
        "fabs(erf(erfinv(0.3)) - 0.3) + fabs(erfc(erfinv(0.999999)) - 1e-6) < 1e-15": 1,
        "rsqrtf(4) + __saturatef(NAN)": 0.5,
        "__hadd(1, 4) + 10 * __rhadd(1, 4)": 32,
        "isnan(__powf(out[0] - 2, out[0] + 1.5f)) + __powf(out[0] + 1, 3)": 2,
        "(1 / fmaxf(-out[0], out[0]) > 0) + (1 / fminf(out[0], -out[0]) < 0)": 2,
        "(half2(2, 2) > half2(1, 1)) + (half2(2, 1) > half2(1, 1))": 1,
        "__hgt2_mask(half2(2, 1), half2(1, 1))": 0xFFFF,
    }
    body = "\n".join(f"out[{n + 1}] = {each};" for n, each in enumerate(expected))
    out = torch.zeros(len(expected) + 1, dtype=torch.float64, device=device)
    source = body.replace("out[0]", "float(out[0])")
    kernel_of(source, "double* out", "#include <cuda_fp16.h>")(1, 1, (out,))
    assert dict(zip(expected, out.tolist()[1:], strict=True)) == expected


def test_stores_that_a_library_makes_are_kept_and_checked():
    body = """float three[] = {5, 6, 7};
      std::copy(three, three + 3, copied);
      modff(2.5f + *whole, whole);
      std::frexp(8.0 + *exponent, exponent);"""
    kernel = kernel_of(body, "float* copied, float* whole, int* exponent", "#include <algorithm>")
    args = torch.zeros(3), torch.zeros(1), torch.zeros(1, dtype=torch.int32)
    kernel(1, 1, args)
    assert [each.tolist() for each in args] == [[5, 6, 7], [2], [4]]
    with pytest.raises(kernels.KernelFault, match="of copied, which has 8 bytes"):
        kernel(1, 1, (args[0][:2], *args[1:]))


def test_warp_functions_in_a_block_of_two_dimensions(device):
    expected = {
        "__shfl_sync(~0u, t, 11, 8)": lambda t: t // 8 * 8 + 3,
        "__shfl_up_sync(~0u, t, 3, 16)": lambda t: t - 3 if t % 16 >= 3 else t,
        "__shfl_down_sync(~0u, t, 3, 16)": lambda t: t + 3 if t % 16 < 13 else t,
        "__shfl_xor_sync(~0u, t, 8, 8)": lambda t: t - 8 if t & 8 else t,
        "__ballot_sync(~0u, t % 32 < 3)": lambda t: 7,
        "__any_sync(~0u, t == 40) + 2 * __all_sync(~0u, t < 32)": lambda t: 1 + (t < 32),
        "__match_any_sync(~0u, t / 4)": lambda t: 15 << t % 32 // 4 * 4,
        "__reduce_max_sync(~0u, t)": lambda t: t | 31,
        "__syncthreads_count(t % 3 == 0)": lambda t: 22,
        "rank_of(binary_partition(warp, t % 2 == 0))": lambda t: 21 - t % 2,
        "rank_of(labeled_partition(warp, 9 - t % 32 / 8))": lambda t: 40 + t % 32 // 8,
        "__syncthreads_and(t) + 2 * __syncthreads_or(t)": lambda t: 2,
    }
    body = """using namespace cooperative_groups;
      int t = thread_block::thread_rank();
      auto warp = tiled_partition<32>(this_thread_block());
      auto rank_of = [](auto x) { return 10 * x.meta_group_size() + x.meta_group_rank(); };"""
    body += "\n".join(f"out[{n} * 64 + t] = {each};" for n, each in enumerate(expected))
    out = torch.zeros(len(expected), 64, dtype=torch.int64, device=device)
    kernel_of(body, "long long* out", "#include <cooperative_groups.h>")(1, (16, 4), (out,))
    assert out.tolist() == [list(map(each, range(64))) for each in expected.values()]


def test_the_active_lanes_of_a_branch_make_a_group():
    body = """if (threadIdx.x % 3 == 0) {
      auto group = cooperative_groups::coalesced_threads();
      out[threadIdx.x] = group.shfl(threadIdx.x, 2) + 100 * group.size() + group.thread_rank();
    }"""
    got = run(body, threads=9, size=9, before="#include <cooperative_groups.h>")
    assert got == [306, 0, 0, 307, 0, 0, 308, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ctype", "stored", "summed", "sizes", "dtype"),
    [
        ("__nv_bfloat16", "__nv_bfloat16", "float", (8, 32, 16), torch.bfloat16),
        ("half", "half", "half", (32, 8, 16), torch.float16),
        ("precision::tf32", "float", "float", (16, 16, 8), torch.float32),
        ("signed char", "signed char", "int", (16, 16, 16), torch.int8),
        ("double", "double", "double", (8, 8, 4), torch.float64),
    ],
)
def test_wmma_in_each_type(ctype, stored, summed, sizes, dtype, device):
    body = f"""using namespace nvcuda::wmma;
      fragment<matrix_a, M, N, K, {ctype}, col_major> left;
      fragment<matrix_b, M, N, K, {ctype}, row_major> right;
      fragment<accumulator, M, N, K, {summed}> sum;
      load_matrix_sync(left, a, M), load_matrix_sync(right, b, N);
      load_matrix_sync(sum, c, M, mem_col_major);
      mma_sync(sum, left, right, sum);
      store_matrix_sync(c, sum, M, mem_col_major);"""
    parameters = f"const {stored}* a, const {stored}* b, {summed}* c"
    before = "#include <cuda_bf16.h>\n#include <mma.h>\nconstexpr int M = {}, N = {}, K = {};"
    kernel, (m, n, k) = kernel_of(body, parameters, before.format(*sizes)), sizes
    generator = torch.Generator().manual_seed(0)
    a, b, c = (torch.randint(-4, 5, x, generator=generator) for x in ((k, m), (k, n), (n, m)))
    out = c.to(device, getattr(torch, summed))
    kernel(1, 32, (a.to(device, dtype), b.to(device, dtype), out))
    assert out.tolist() == (c + b.T @ a).tolist()
    assert gpu.build(kernel._source, "sm_80").image


@pytest.mark.slow
def test_an_accumulator_becomes_an_operand_in_its_registers(device):
    body = """using namespace nvcuda::wmma;
      fragment<accumulator, 16, 16, 16, float> sum;
      fragment<matrix_a, 16, 16, 16, half, row_major> left;
      fragment<matrix_b, 16, 16, 16, half, col_major> right;
      load_matrix_sync(sum, x, 16, mem_row_major);
      for (int n = 0; n < 16; ++n) left.x[n] = sum.x[n % 8];
      for (int n = 0; n < 16; ++n) right.x[n] = sum.x[n % 2 + n / 2 % 2 * 4 + n / 4 % 2 * 2];
      mma_sync(sum, left, right, sum);
      store_matrix_sync(x, sum, 16, mem_row_major);"""
    x = torch.randint(-4, 5, (16, 16), generator=torch.Generator().manual_seed(0)).float()
    out = x.to(device, copy=True)
    kernel_of(body, "float* x", "#include <mma.h>")(1, 32, (out,))
    assert out.tolist() == (x + x @ x.T).tolist()


def test_shared_memory_in_every_form_of_declaration():
    before = """template <typename A, typename B> struct Pair { A a; B b; }; \
      __shared__ int outer; extern __shared__ __align__(16) unsigned char bytes[];"""
    body = """alignas(16) __shared__ volatile float a[2][3], b, *pointer;
      static __shared__ Pair<int, Pair<char, float>> pairs[1 << 1];
      __shared__ union { int i; float f; } either;
      float __shared__ late[sizeof(a) > 4 ? 2 : 1] __attribute__((aligned(8)));
      auto by_value = [=] { late[1] = 5; };
      by_value();
      a[1][2] = 1, pointer = &b, *pointer = 2, pairs[1].b.b = 3, either.f = 4, outer = 6;
      out[0] = a[1][2] + b + pairs[1].b.b + either.f + late[1] + outer + sizeof(a);"""
    assert run(body, before=before) == [45]


def test_macros_and_headers_come_from_the_options(tmp_path, monkeypatch):
    (tmp_path / "csrc").mkdir()
    (tmp_path / "csrc" / "mine.cuh").write_text("__device__ float at(float* x) { return x[N]; }")
    monkeypatch.chdir(tmp_path)
    options = ("-D", "N=1", "--define-macro=T=float", "-DHALF", "-Icsrc", "--use_fast_math")
    how = {"before": '#include <mma.h>\n#include "mine.cuh"', "options": options}
    assert run("out[0] = at(out) + T(HALF);", size=2, **how) == [1, 0]
    with pytest.raises(kernels.KernelFault, match=r"mine.cuh:1: __device__ float at"):
        run("out[0] = at(out) + T(HALF);", size=1, **how)


def test_an_edited_header_reaches_both_compilers(tmp_path):
    images = set()
    for value in (1, 2):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}")
        kernel = kernel_of("*out = VALUE;", before="#include <value.h>", options=(f"-I{tmp_path}",))
        emulated._load.cache_clear()  # As in a new process.
        kernel(1, 1, (out := torch.zeros(1),))
        assert out.item() == value
        images.add(gpu.build(kernel._source, "compute_80").image)
    assert len(images) == 2


def test_a_file_saved_on_windows_keeps_its_lines():
    code = "\ufeff// größe\r\n__global__ void k(float* out) {\r\n  out[1] = 1;\r\n}\r\n"
    with pytest.raises(kernels.KernelFault, match=r"at k.cu:3: out\[1\] = 1;$"):
        kernels.RawKernel(code, "k")(1, 1, (torch.zeros(1),))


def test_printf_reaches_pythons_output_even_before_a_fault(capsys):
    with pytest.raises(
        kernels.KernelFault, match=r"thread 1 .* fails the assertion threadIdx.x < 1"
    ):
        run('printf("%d of %s\\n", threadIdx.x, "two"); assert(threadIdx.x < 1);', threads=2)
    assert capsys.readouterr().out == "0 of two\n1 of two\n"


def test_a_launch_that_fails_changes_nothing_and_the_next_one_runs():
    kernel, out = kernel_of("out[threadIdx.x] = 1;"), torch.zeros(8)
    with pytest.raises(kernels.KernelFault, match="offset 16 of out, which has 16 bytes"):
        kernel(1, 5, (out[:4],))
    assert not out.any()
    kernel(1, 4, (out[2:6],))
    assert out.tolist() == [0, 0, 1, 1, 1, 1, 0, 0]


def test_overlapping_arguments_share_their_memory():
    x = torch.tensor([1.0, 0, 0])
    kernel_of("b[0] = a[0] + 1; b[1] = a[1] + 1;", "float* a, float* b")(1, 1, (x[:2], x[1:]))
    assert x.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (
            'asm volatile("mov.u32 %0, %%smid;" : "=r"(*(int*)out));',
            "`mov.u32 %0, %%smid`, at k.cu:3",
        ),
        ("*out = *(float*)malloc(4);", "has no malloc, at k.cu:3"),
        ("*out = clock64();", "k.cu:3:.*'clock64'"),
        ("*out = int(*out + 3e9f);", "casts a NaN.*\nat k.cu:3"),
        ("*out = 1u << (32 + int(*out));", "shifts.*\nat k.cu:3"),
    ],
)
def test_what_cannot_be_emulated_is_refused_by_name_and_line(body, words):
    with pytest.raises(kernels.NotEmulated, match=words):
        run(body)


def test_a_refusal_in_a_template_of_ours_names_the_users_line():
    body = "cooperative_groups::tiled_partition<64>(cooperative_groups::this_thread_block());"
    with pytest.raises(kernels.NotEmulated, match=r"CUDA: k.cu:3:.*more than one warp"):
        run(body, before="#include <cooperative_groups.h>")


def test_ptx_that_the_kernel_never_reaches_is_no_obstacle():
    before = '__device__ void unused() { asm("bar.sync 1;"); }'
    body = (
        'int lane; asm("mov.u32 %0, %laneid;" : "=r"(lane)); asm("// a" ::: "memory"); out[lane]++;'
    )
    assert run(body, threads=2, size=2, before=before) == [1, 1]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("*out = 1 / int(*out);", "divides an integer by zero"),
        ("*out = (int(*out) + INT_MIN) / (int(*out) - 1);", "the least one by -1"),
        ('printf("%f %s", 1.0, threadIdx.x + 1);', "out of bounds"),
        (
            "float a[4] = {}, *p = a; p[10 + int(*out)] = 1; *out = a[0];",
            "out of bounds of a local",
        ),
        ("*out = *(float*)long(*out);", "null pointer"),
        ("memcpy(out, out + 1, 4);", "reads 4 bytes at offset 4 of out"),
        ("struct R { static float f(float* x) { return f(x) + *x; } }; *out = R::f(out);", "stack"),
    ],
)
def test_what_would_crash_the_process_is_a_fault(body, words):
    with pytest.raises(kernels.KernelFault, match=words):
        run(body)


SHARED = "__shared__ float s[32]; int t = threadIdx.x; s[t] = t; "
PADDED = "struct P { float a; long b; };"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("__shared__ float4 s; s.x = 1; *(float4*)out = s;", "offset 4 .* never written"),
        ("__shared__ char s[16]; *(int*)s = 1; *(int4*)out = *(int4*)s;", "never written"),
        (SHARED + "out[t] = __any_sync(~0u, t); out[t] += s[31 - t];", "race in shared memory"),
        ("if (threadIdx.x < 16) __syncthreads(); out[threadIdx.x] = 1; return;", "missed barrier"),
        (SHARED + "float* p = &s[t + 1]; __syncwarp(); out[t] = *p;", "offset 128 of the shared"),
    ],
)
def test_a_fault_that_a_near_twin_lacks(body, words):
    with pytest.raises(kernels.KernelFault, match=words):
        run(body, threads=32, size=32)


@pytest.mark.parametrize(
    "body",
    [
        PADDED + "__shared__ char s[512]; P* p = (P*)s + threadIdx.x; p->a = p->b = 1;"
        "((P*)out)[threadIdx.x] = *p; __syncwarp(); *out = 1;",
        SHARED + "__syncwarp(); float v = __shfl_sync(~0u, s[1], 0); s[t] = *out = v;",
        SHARED + "float* p = &s[t + 9]; __syncwarp(); if (t == 0) *out = p[-8];",
        "if (threadIdx.x) { out[1] = 2; return; } __syncthreads(); *out = 1;",
        "int n = 0; if (threadIdx.x % 2) n = __popc(__activemask()); *out = __activemask() == ~0u;"
        "out[1 + threadIdx.x] = n;",
    ],
)
def test_a_clean_twin_is_not_flagged(body):
    assert run(body, threads=32, size=128)[0] == 1


# One source, as compiling takes the time.
SLIPS = """
__device__ int total;
__global__ void k(int slip, float out[][1], long long address) {
  __shared__ float s[32];
  float v = -1, *p = s, unset;
  const int t = threadIdx.x;
  if (slip == 0) total += 1;
  if (slip == 1) v = p[threadIdx.x - 1];
  if (slip == 2) v = *(float*)address;
  if (slip == 3) v = unset;
  for (int d = 16; d; d /= 2) {
    const float other = __shfl_down_sync(~0u, v, d);
    if (slip == 4 || t + d < blockDim.x) v = fmaxf(v, other);
    while (slip == 6) __syncwarp();
  }
  if (t == 0 && slip == 5) printf("%d ", ++total);
  if (t == 0) out[0][0] = v, out[1][0] += 1;
}"""


def slipped(slip, address=0):
    kernels.RawKernel(SLIPS, "k")(1, 8, (slip, out := torch.zeros(2), address))
    return out.tolist()


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        (0, "race in global memory: thread 0 .* a __device__ variable.*\nat k.cu:7"),
        (1, "out of bounds: thread 0 .* of the shared array s.*\nat k.cu:8"),
        (4, "undefined shuffle: thread 0 .* lane 16.* offset 0 of out.*\nat k.cu:12"),
    ],
)
def test_a_slip_is_named_with_its_buffer(slip, words):
    with pytest.raises(kernels.KernelFault, match=words):
        slipped(slip)


def test_a_launch_that_ignores_an_absent_lane_takes_effect_once(capsys):
    assert slipped(5) == slipped(5) == [-1, 1]
    first, second = map(int, capsys.readouterr().out.split())
    assert second == first + 1


def test_a_tensor_behind_an_integer_is_refused_and_a_wild_address_is_a_fault():
    hidden = torch.ones(1)
    with pytest.raises(kernels.NotEmulated, match=r"no pointer parameter.*\nat k.cu:9"):
        slipped(2, hidden.data_ptr())
    with pytest.raises(kernels.KernelFault, match="in no argument"):
        slipped(2, -8)
    with pytest.raises(TypeError, match="Pass the tensor itself"):
        kernels.RawKernel(SLIPS, "k")(1, 8, (0, hidden.data_ptr(), 0))
    with pytest.raises(TypeError, match="out points to float"):
        kernels.RawKernel(SLIPS, "k")(1, 8, (0, hidden.double(), 0))


def test_a_local_that_was_never_set_shows_in_the_result():
    is_filled = any("auto-var-init" in each for each in toolchain.kernel_flags())  # From g++ 12.
    assert slipped(3)[0] < -1e38 if is_filled else toolchain._gcc_release() == 11


@pytest.mark.slow
def test_names_headers_and_options_that_both_compilers_take():
    code = """#include <stdbool.h>
      #include <chrono>
      #include <math_functions.h>
      #include <cuda_fp16.h>
      typedef unsigned long long ulong;
      __constant__ float gamma[] = {2};
      __device__ half operator+(const half& a, const half& b) { return __hsub(a, b); }
      extern "C" __global__ void div(float out[][4]) {
        atomicAdd((float4*)out, make_float4(gamma[0], ulong(3), half(5.f) + half(1.f), 0));
      }"""
    options = "-D__CUDA_NO_HALF_OPERATORS__", "-O3", "--expt-relaxed-constexpr", "-rdc=true"
    options += "-gencode", "arch=compute_90,code=sm_90", "--maxrregcount", "32"
    kernel = kernels.RawKernel(code, "div", options, backend="nvcc")
    kernel(1, 1, (out := torch.zeros(4),))
    assert out.tolist() == [2, 3, 4, 0]
    (parameter,) = parameters_of(kernel._source, gpu.build(kernel._source, "compute_90").codes)
    assert parameter.dtype == torch.float32


@pytest.mark.slow
def test_idioms_that_both_compilers_take():
    before = "#include <cuda_bf16.h>\n#include <vector>\ntypedef unsigned long long uint64_t;"
    body = """using byte = uint8_t;
      __shared__ half s[2];
      volatile half* v = s;
      half h = 1;
      v[0] = h, v[1] = ++h;
      const __half_raw raw = h;
      auto twice = [&] __device__ (uint n) { return uint64_t(byte(n)) * 2; };
      *out = __half2float(v[1]) + float(__nv_bfloat16(h)) + twice(raw.x >> 14) + (M_1_PI < HUGE_VAL)
             + std::is_same<ushort, uint16_t>::value + (half2(h, h) == half2(h, h));"""
    assert run(body, before=before) == [9]
    assert gpu.build(kernel_of(body, before=before)._source, "compute_80").image


def test_nvrtc_has_the_constants_with_no_header():
    kernel = kernel_of("constexpr float x = -INFINITY; *out = *out ? x : NAN + INT_MAX;")
    assert gpu.build(kernel._source, "compute_80").image


def test_a_mistake_in_the_source_is_no_limit_of_the_emulators():
    with pytest.raises(kernels.CompileError, match=r"k.cu:3:.*'otu'") as caught:
        run("otu[0] = 1;")
    assert not isinstance(caught.value, kernels.NotEmulated)
    with pytest.raises(kernels.CompileError, match="frame size"):
        run("volatile float big[1 << 20]; big[int(*out)] = 1; *out = big[0];")
    with pytest.raises(kernels.CompileError, match="no single kernel named scael"):
        kernels.RawKernel("__global__ void scale() {}", "scael").compile(device="cpu")


def test_a_launch_keeps_to_the_cards_limits_and_its_own(monkeypatch):
    code = """__global__ void __launch_bounds__(1 << 6, 2) k(float* out) {
      __shared__ float fixed[10000];
      fixed[threadIdx.x] = 1;
      out[threadIdx.x] = __CUDA_ARCH__ * fixed[threadIdx.x];
    }"""
    kernel, out = kernels.RawKernel(code, "k"), torch.zeros(128)
    kernel(1, 64, (out,), shared_mem=70_000)
    assert out[0] == 900
    with pytest.raises(ValueError, match="128 threads, and its __launch_bounds__ allow 64"):
        kernel(1, 128, (out,))
    monkeypatch.setenv("KERNELS_CARD", "l4")
    with pytest.raises(ValueError, match="40000 static and 70000 dynamic bytes"):
        kernel(1, 64, (out,), shared_mem=70_000)
    kernel(1, 64, (out,))
    assert out[0] == 890


def test_ctrl_c_stops_a_kernel_that_never_ends():
    kernel = kernel_of("for (int i = 0; out[i % 2] == 0; ++i) {}")
    kernel(1, 1, (torch.ones(2),)), slipped(7)  # They are compiled before the clock starts.
    # A background job starts with the signal ignored.
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for endless in (lambda: kernel(1, 1, (torch.zeros(2),)), lambda: slipped(6)):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            with pytest.raises(KeyboardInterrupt):
                endless()
    finally:
        signal.signal(signal.SIGALRM, before)
    kernel(1, 1, (torch.ones(2),))


def test_any_text_is_rewritten_with_its_lines_in_place():
    words = "__shared__ extern asm volatile return __launch_bounds__ alignas float k void x %0"
    words = [*words.split(), *"()[]{}<>,;:\n\"'", '"trap;"', '"ex2.approx.f32 %0, %9;"', "::", "/*"]
    words += ["<<<", ">>>(", ". data_ptr (", "-> data <", "is_cuda", "& x [", "return ;"]
    for seed in range(3000):
        draw = random.Random(seed)
        text = " ".join(draw.choices(words, k=draw.randrange(24)))
        for rewritten in (Rewritten, RewrittenExtension):
            assert rewritten(f'# 1 "k.cu"\n{text}').text.count("\n") == text.count("\n") + 2
        assert len(parameters_of(Source(text, "k", ()), [1028])) == 1


@pytest.mark.slow
def test_a_launch_runs_between_the_graphs_of_torch_compile():
    kernel = kernels.RawKernel(SLIPS, "k")

    def launcher(x):
        kernel(1, 8, (7, out := x * 2, len(x)))
        return out + 1

    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=r"unless its launcher is under @kernels\.tunable"):
        torch.compile(launcher, backend="aot_eager", fullgraph=True)(torch.ones(2))
    compiled = torch.compile(launcher, backend="aot_eager", dynamic=True)
    assert compiled(torch.ones(3)).tolist() == [0, 4, 3]
