// All of the inline PTX. The emulator has its own form of this file, and the same checks test both.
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
// Whether it pays to load values well before they are needed.
constexpr bool HAS_MANY_REGISTERS = true;
// Whether one thread's `__threadfence` between two barriers does for its whole block.
constexpr bool BARRIERS_PASS_FENCES_ON = true;

DEVICE uint8_t* shared_memory() {
    extern __shared__ __align__(16) uint8_t bytes[];
    return bytes;
}

// From sm_90 on, a kernel starts while the one before it still runs. Until it has called this it may touch nothing but
// what the host has uploaded. Every block must call it before leaving, or the next kernel would not wait for the last.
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

// What would be subnormal is zero.
DEVICE float quick_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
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

// The rest is for warpgroups, which are four warps that Hopper, and nothing before or since, lets multiply as one.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool HAS_WARPGROUPS = true;
#else
constexpr bool HAS_WARPGROUPS = false;
#endif

// Starts `c += a * b`, where `b` describes 16x64 in shared memory. A warp's `a` is as for `mma_f16`, and its `c` is as
// eight of those. Neither may be touched until the product has been awaited. A line of `b` is a column, unless
// `BY_ROWS`.
#define FOUR(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define DEFINE_START_PRODUCT(type)                                                                             \
    template <bool BY_ROWS = false>                                                                            \
    DEVICE void start_product_##type(float (*c)[4], const uint32_t (&a)[4], uint64_t b) {                      \
        asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." #type "." #type                             \
                     " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
                     "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "                      \
                     "{%32, %33, %34, %35}, %36, 1, 1, 1, %37;"                                                \
                     : FOUR(0), FOUR(1), FOUR(2), FOUR(3), FOUR(4), FOUR(5), FOUR(6), FOUR(7)                  \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(BY_ROWS)));                 \
    }
DEFINE_START_PRODUCT(f16)
DEFINE_START_PRODUCT(bf16)

// Keeps the compiler from moving a register's reads and writes past the calls around this one.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

// Comes between writing registers and starting products that take them.
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for the committed products, but for the latest `PENDING` groups.
template <int PENDING>
DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Lets products that start after the next barrier see what this thread has put in shared memory.
DEVICE void show_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
