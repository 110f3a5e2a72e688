// `load_if` and `store_if` for one element of float8, which PTX holds in 16 bits. The file follows
// `guarded_load.cuh`, and is apart from it so that it is no part of the other dtypes' kernels.
#ifdef __CUDA_ARCH__
template <>
INLINE Word<1> load_if<1, true>(bool is_wanted, const void* from) {
  u16 bits = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u8 %0, [%1]; }"
               : "+h"(bits)
               : "l"(__cvta_generic_to_global(from)), "r"(u32(is_wanted)));
  return {u8(bits)};
}

template <>
INLINE void store_if<true, 1>(bool is_wanted, void* to, Word<1> word) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p st.global.u8 [%0], %2; }" ::"l"(
                   __cvta_generic_to_global(to)),
               "r"(u32(is_wanted)), "h"(u16(word.bits)));
}
#endif
