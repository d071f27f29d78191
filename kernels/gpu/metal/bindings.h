// How Metal calls a kernel and tells a thread where it is. The emulator has its own form of this file.
#pragma once

#include <metal_stdlib>

// In program scope, so that any function can use them.
uint3 threadIdx [[thread_position_in_threadgroup]];
uint3 blockIdx [[threadgroup_position_in_grid]];
uint3 blockDim [[threads_per_threadgroup]];
uint3 gridDim [[threadgroups_per_grid]];
threadgroup uint4* constant shared_words [[threadgroup(0)]];

#define DEVICE inline __attribute__((always_inline))
#define UNROLL _Pragma("clang loop unroll(full)")
// The copy is there for its methods, and the compiler drops it. Naming `threads` limits registers so that they fit.
#define KERNEL(name, Args, threads, blocks)                                                                   \
    DEVICE void name##_body(const thread Args& args);                                                         \
    [[max_total_threads_per_threadgroup(threads)]] [[kernel]] void name(constant Args& given [[buffer(0)]]) { \
        const Args args = given;                                                                              \
        name##_body(args);                                                                                    \
    }                                                                                                         \
    DEVICE void name##_body(const thread Args& args)

DEVICE threadgroup uint8_t* shared_memory() { return reinterpret_cast<threadgroup uint8_t*>(shared_words); }
