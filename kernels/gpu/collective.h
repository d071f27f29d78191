// What the threads of a warp, of a block, or of several blocks work out together. All of them must make the call.
#pragma once

#include "common.h"

// Metal lets only a kernel declare shared variables, so those of the functions here start every block's shared memory.
ABI CONSTANT int EXCHANGE_BYTES = 1408;
CONSTANT int DIGITS = 256;

struct Threshold {
    uint32_t key;
    // How many of the values that have this very key are among the largest.
    int ties;
};

struct Exchange {
    uint64_t by_warp[WARP];
    int histogram[DIGITS];
    Threshold found;
    int is_last;
};
static_assert(sizeof(Exchange) <= EXCHANGE_BYTES, "launches make room for this much");

DEVICE SHARED Exchange* exchange() { return reinterpret_cast<SHARED Exchange*>(shared_memory()); }

// The rest, of the size that the launch asked for.
template <class T>
DEVICE SHARED T* own_shared() {
    return reinterpret_cast<SHARED T*>(shared_memory() + EXCHANGE_BYTES);
}

// A value for each warp. Whoever uses them ends with a barrier.
template <class T>
DEVICE SHARED T* warp_values() {
    return reinterpret_cast<SHARED T*>(exchange()->by_warp);
}

struct Sum {
    template <class T>
    DEVICE T operator()(T a, T b) const {
        return a + b;
    }
};

struct Max {
    template <class T>
    DEVICE T operator()(T a, T b) const {
        return a > b ? a : b;
    }
};

// Over the lanes whose numbers differ only in `BITS`.
template <class Op, int BITS = WARP - 1, class T>
DEVICE T warp_reduce(T value) {
    UNROLL for (int bit = 4; bit >= 0; bit--) {
        if (BITS >> bit & 1) value = Op()(value, shuffle(value, lane() ^ 1 << bit));
    }
    return value;
}

template <class Op, class T>
DEVICE T block_reduce(T value) {
    SHARED T* by_warp = warp_values<T>();
    value = warp_reduce<Op>(value);
    if (lane() == 0) by_warp[warp()] = value;
    __syncthreads();
    // Blocks have a power of two of warps.
    const int warps = blockDim.x / WARP;
    value = by_warp[lane() & (warps - 1)];
    for (int bit = 1; bit < warps; bit *= 2) value = Op()(value, shuffle(value, lane() ^ bit));
    __syncthreads();
    return value;
}

// Returns `total` plus the values of the threads before this one, and adds those of all threads to `total`.
DEVICE int block_scan(int value, THREAD int& total) {
    SHARED int* by_warp = warp_values<int>();
    int through = value;
    UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
        const int earlier = shuffle(through, max(lane() - distance, 0));
        if (lane() >= distance) through += earlier;
    }
    if (lane() == WARP - 1) by_warp[warp()] = through;
    __syncthreads();
    int before = 0;
    for (int other = 0; other < int(blockDim.x) / WARP; other++) {
        if (other == warp()) before = total + through - value;
        total += by_warp[other];
    }
    __syncthreads();
    return before;
}

// True in the last of `blocks` blocks to get here, which may then `read_published` what the others `publish`ed.
// It leaves `arrivals` at zero, as it found it.
DEVICE bool is_last_to_arrive(GLOBAL int* arrivals, int blocks) {
    if (!BARRIERS_PASS_FENCES_ON) __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        exchange()->is_last = atomicAdd(arrivals, 1) == blocks - 1;
        __threadfence();
        if (exchange()->is_last) publish(arrivals, 0);
    }
    __syncthreads();
    if (!BARRIERS_PASS_FENCES_ON) __threadfence();
    return exchange()->is_last;
}

// An integer that sorts as the float does.
DEVICE uint32_t sort_key(float x) {
    const uint32_t bits = __float_as_uint(x + 0.0f);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

// A value and its index, as one number that is larger for larger values and then for lower indices.
using Rank = uint64_t;
CONSTANT Rank ABOVE_ALL = ~uint64_t(0);
DEVICE Rank rank_of(float value, int index) { return Rank(sort_key(value)) << 32 | uint32_t(~(index + 1)); }
DEVICE int index_of(Rank rank) { return ~int(rank) - 1; }

// The `sort_key` of the `k`th largest value, found a byte at a time. The block needs at least 256 threads.
DEVICE Threshold kth_largest(const GLOBAL float* values, int count, int k) {
    SHARED int* histogram = exchange()->histogram;
    Threshold threshold = {0, k};
    for (int shift = 24; shift >= 0; shift -= 8) {
        const int digit = DIGITS - 1 - int(threadIdx.x);
        if (digit >= 0) histogram[digit] = 0;
        __syncthreads();
        for (int i = threadIdx.x; i < count; i += blockDim.x) {
            const uint32_t key = sort_key(values[i]) >> shift;
            if (key / DIGITS == threshold.key) atomicAdd_block(&histogram[key % DIGITS], 1);
        }
        __syncthreads();
        int total = 0;
        const int here = digit >= 0 ? histogram[digit] : 0, above = block_scan(here, total);
        if (above < threshold.ties && threshold.ties <= above + here) {
            exchange()->found = Threshold{threshold.key * DIGITS + digit, threshold.ties - above};
        }
        __syncthreads();
        threshold = exchange()->found;
    }
    return threshold;
}
