// All of the inline PTX. The emulator has its own form of this file, and `trials.h` tests both.
#pragma once

#include <math.h>
#include <stdint.h>

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
// CUDA needs no address spaces.
#define GLOBAL
#define SHARED
#define THREAD
#define CONSTANT constexpr
// `blocks` is how many must fit on a multiprocessor at once, which limits their registers.
#define KERNEL(name, Args, threads, blocks) \
    extern "C" __global__ void __launch_bounds__(threads, blocks) name(const __grid_constant__ Args args)

// Whether `copy_async` returns before it has copied.
constexpr bool COPIES_AHEAD = true;

DEVICE uint8_t* shared_memory() {
    extern __shared__ __align__(16) uint8_t bytes[];
    return bytes;
}

// From sm_90 on, a kernel starts while the one before it still runs. Until it has called this it may touch nothing but
// weights, and every block must call it before leaving, or the kernel after it would not wait for the one before.
DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

template <class T>
DEVICE T shuffle(T value, int from_lane) {
    return __shfl_sync(~0u, value, from_lane);
}

// For values that pass between the blocks of one launch.
template <class T>
DEVICE void publish(T* to, T value) {
    *to = value;
}

template <class T>
DEVICE T read_published(const T* from) {
    return __ldcg(from);
}

DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// For weights, which are read once and would only push activations out of the first-level cache.
DEVICE void load_once(uint32_t (&to)[4], const void* from) {
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "l"(from));
}

DEVICE void load_once(uint32_t (&to)[2], const void* from) {
    asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from));
}

DEVICE uint32_t shared_address(const void* pointer) { return uint32_t(__cvta_generic_to_shared(pointer)); }

// Starts to copy 16 bytes to shared memory, or to write zeros there if they aren't `present`.
DEVICE void copy_async(void* to, const void* from, bool present = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(present ? 16 : 0)
                 : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for this thread's committed copies, but for the latest `PENDING` groups.
template <int PENDING>
DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Four 8x8 matrices of 16-bit elements. Lane `8 * i + r` gives the address of row `r` of matrix `i`.
DEVICE void load_matrices(uint32_t (&to)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
}

DEVICE void load_matrices_transposed(uint32_t (&to)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// `c += a * b`, of shapes 16x8, 16x16 and 16x8. With `g = lane / 4` and `t = 2 * (lane % 4)`, a lane holds pairs:
//   of a: [g][t..], [g + 8][t..], [g][t + 8..], [g + 8][t + 8..]
//   of b: [t..][g], [t + 8..][g]
//   of c: [g][t..], [g + 8][t..]
#define DEFINE_MMA(type)                                                                      \
    DEVICE void mma_##type(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) { \
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." #type "." #type                 \
                     ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"   \
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                         \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));         \
    }
DEFINE_MMA(f16)
DEFINE_MMA(bf16)

// `a * b + c` on two pairs of bf16, subnormal ones included.
DEVICE uint32_t fma_bf16(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t result;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// `a & mask | bits`, which the compiler would make two instructions of when both are constants.
DEVICE uint32_t mask_and_set(uint32_t a, uint32_t mask, uint32_t bits) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(a), "r"(mask), "r"(bits));
    return result;
}

DEVICE uint32_t pack_bf16(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// What is too large becomes the largest finite value.
DEVICE uint32_t pack_f16(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
