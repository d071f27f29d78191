// What CUDA and `../cuda/primitives.h` give a kernel, in Metal 3.2. A block is a threadgroup, and a warp a SIMD-group.
#pragma once

#include "bindings.h"

#pragma clang diagnostic ignored "-Wc++17-extensions"

#define GLOBAL device
#define SHARED threadgroup
#define THREAD thread
#define CONSTANT constexpr constant

CONSTANT bool COPIES_AHEAD = false;
CONSTANT bool HAS_MANY_REGISTERS = false;
CONSTANT bool BARRIERS_PASS_FENCES_ON = false;

DEVICE int min(int a, int b) { return a < b ? a : b; }
DEVICE int max(int a, int b) { return a > b ? a : b; }
DEVICE int __popc(int bits) { return metal::popcount(bits); }
DEVICE float __uint_as_float(uint32_t bits) { return as_type<float>(bits); }
DEVICE uint32_t __float_as_uint(float x) { return as_type<uint32_t>(x); }

DEVICE float fabsf(float x) { return metal::fabs(x); }
DEVICE float fminf(float a, float b) { return metal::fmin(a, b); }
DEVICE float fmaxf(float a, float b) { return metal::fmax(a, b); }
DEVICE float rintf(float x) { return metal::rint(x); }
DEVICE float sqrtf(float x) { return metal::sqrt(x); }
DEVICE float rsqrtf(float x) { return metal::rsqrt(x); }
DEVICE float expf(float x) { return metal::exp(x); }
DEVICE float exp2f(float x) { return metal::exp2(x); }
DEVICE float quick_exp2(float x) { return metal::exp2(x); }
DEVICE float logf(float x) { return metal::log(x); }
DEVICE float tanhf(float x) { return metal::tanh(x); }

// Metal has none. The quotient undoes the rounding of the sum.
DEVICE float log1pf(float x) {
    const float sum = 1 + x;
    return sum == 1 ? x : logf(sum) * (x / (sum - 1));
}

DEVICE void __syncthreads() {
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup | metal::mem_flags::mem_device);
}

DEVICE void __threadfence() {
    metal::atomic_thread_fence(metal::mem_flags::mem_device, metal::memory_order_seq_cst, metal::thread_scope_device);
}

DEVICE int atomicAdd(device int* to, int amount) {
    const auto atomic = reinterpret_cast<device metal::atomic_int*>(to);
    return metal::atomic_fetch_add_explicit(atomic, amount, metal::memory_order_relaxed);
}

DEVICE int atomicAdd_block(threadgroup int* to, int amount) {
    const auto atomic = reinterpret_cast<threadgroup metal::atomic_int*>(to);
    return metal::atomic_fetch_add_explicit(atomic, amount, metal::memory_order_relaxed);
}

// Plain accesses to device memory are coherent only within a threadgroup, so these are atomic.
DEVICE void publish(device int* to, int value) {
    metal::atomic_store_explicit(reinterpret_cast<device metal::atomic_int*>(to), value, metal::memory_order_relaxed);
}

DEVICE int read_published(const device int* from) {
    const auto atomic = reinterpret_cast<const device metal::atomic_int*>(from);
    return metal::atomic_load_explicit(atomic, metal::memory_order_relaxed);
}

DEVICE void publish(device float* to, float value) { publish(reinterpret_cast<device int*>(to), as_type<int>(value)); }

DEVICE float read_published(const device float* from) {
    return as_type<float>(read_published(reinterpret_cast<const device int*>(from)));
}

DEVICE void publish(device float4* to, float4 value) {
    UNROLL for (int i = 0; i < 4; i++) publish(reinterpret_cast<device float*>(to) + i, float(value[i]));
}

DEVICE float4 read_published(const device float4* from) {
    const auto at = reinterpret_cast<const device float*>(from);
    return float4(read_published(at), read_published(at + 1), read_published(at + 2), read_published(at + 3));
}

template <class T>
DEVICE T shuffle(T value, int from_lane) {
    return metal::simd_shuffle(value, ushort(from_lane));
}

// Metal shuffles nothing of 64 bits.
DEVICE uint64_t shuffle(uint64_t value, int from_lane) {
    return as_type<uint64_t>(shuffle(as_type<uint2>(value), from_lane));
}

// Kernels don't overlap, nothing prefetches, and a copy is done when it returns.
DEVICE void await_previous_kernel() {}
DEVICE void prefetch_to_l2(const device void*) {}
DEVICE void commit_copies() {}

template <int PENDING>
DEVICE void await_copies() {}

DEVICE void copy_async(threadgroup void* to, const device void* from, bool present = true) {
    uint4 words = uint4(0, 0, 0, 0);
    if (present) words = *static_cast<const device uint4*>(from);
    *static_cast<threadgroup uint4*>(to) = words;
}

DEVICE uint32_t __ldg(const device uint32_t* from) { return *from; }

template <int WORDS>
DEVICE void load_once(thread uint32_t (&to)[WORDS], const device uint32_t* from) {
    const metal::vec<uint32_t, WORDS> words = *reinterpret_cast<const device metal::vec<uint32_t, WORDS>*>(from);
    UNROLL for (int i = 0; i < WORDS; i++) to[i] = words[i];
}

// To the nearest, and to even on a tie.
DEVICE uint32_t round_to_bf16(float x) {
    const uint32_t bits = as_type<uint32_t>(x);
    return metal::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

DEVICE uint32_t pack_bf16(float low, float high) { return round_to_bf16(low) | round_to_bf16(high) << 16; }

// What is too large becomes the largest finite value. `clamp` would hide a NaN.
DEVICE half round_to_f16(float x) { return half(fabsf(x) > 65504 ? metal::copysign(65504.0f, x) : x); }

DEVICE uint32_t pack_f16(float low, float high) {
    return as_type<uint32_t>(half2(round_to_f16(low), round_to_f16(high)));
}
