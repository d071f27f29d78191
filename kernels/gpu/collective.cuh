// What the threads of a warp, of a block, or of several blocks work out together. All of them must make the call.
#pragma once

#include "common.cuh"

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

// Over each run of `LANES` lanes.
template <class Op, int LANES = WARP, class T>
DEVICE T warp_reduce(T value) {
    UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) {
        value = Op()(value, shuffle(value, lane() ^ distance));
    }
    return value;
}

template <class Op, class T>
DEVICE T block_reduce(T value) {
    SHARED(by_warp, T[WARP]);
    value = warp_reduce<Op>(value);
    if (lane() == 0) by_warp[warp()] = value;
    __syncthreads();
    value = by_warp[0];
    for (int other = 1; other < blockDim.x / WARP; other++) value = Op()(value, by_warp[other]);
    __syncthreads();
    return value;
}

// Returns `total` plus the values of the threads before this one, and adds those of all threads to `total`.
DEVICE int block_scan(int value, int& total) {
    SHARED(by_warp, int[WARP]);
    int through = value;
    UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
        const int earlier = shuffle(through, max(lane() - distance, 0));
        if (lane() >= distance) through += earlier;
    }
    if (lane() == WARP - 1) by_warp[warp()] = through;
    __syncthreads();
    int before = 0;
    for (int other = 0; other < blockDim.x / WARP; other++) {
        if (other == warp()) before = total + through - value;
        total += by_warp[other];
    }
    __syncthreads();
    return before;
}

// True in the last of `blocks` blocks to get here, which may then read what the others wrote, with `__ldcg`.
// It leaves `arrivals` at zero, as it found it.
DEVICE bool is_last_to_arrive(int* arrivals, int blocks) {
    SHARED(is_last, bool);
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
        is_last = atomicAdd(arrivals, 1) == blocks - 1;
        if (is_last) *arrivals = 0;
    }
    __syncthreads();
    __threadfence();
    return is_last;
}

// An integer that sorts as the float does.
DEVICE uint32_t sort_key(float x) {
    const uint32_t bits = __float_as_uint(x + 0.0f);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

// A value and its index, as one number that is larger for larger values and then for lower indices.
using Rank = unsigned long long;
constexpr Rank ABOVE_ALL = ~0ull;
DEVICE Rank rank_of(float value, int index) { return Rank(sort_key(value)) << 32 | uint32_t(~(index + 1)); }
DEVICE int index_of(Rank rank) { return ~int(rank) - 1; }

struct Threshold {
    uint32_t key;
    // How many of the values that have this very key are among the largest.
    int ties;
};

// The `sort_key` of the `k`th largest value, found a byte at a time. The block needs at least 256 threads.
DEVICE Threshold kth_largest(const float* values, int count, int k) {
    constexpr int DIGITS = 256;
    SHARED(histogram, int[DIGITS]);
    SHARED(found, Threshold);
    Threshold threshold = {0, k};
    for (int shift = 24; shift >= 0; shift -= 8) {
        const int digit = DIGITS - 1 - int(threadIdx.x);
        if (digit >= 0) histogram[digit] = 0;
        __syncthreads();
        for (int i = threadIdx.x; i < count; i += blockDim.x) {
            const uint32_t key = sort_key(values[i]) >> shift;
            if (key / DIGITS == threshold.key) atomicAdd(&histogram[key % DIGITS], 1);
        }
        __syncthreads();
        int total = 0;
        const int here = digit >= 0 ? histogram[digit] : 0, above = block_scan(here, total);
        if (above < threshold.ties && threshold.ties <= above + here) {
            found = {threshold.key * DIGITS + digit, threshold.ties - above};
        }
        __syncthreads();
        threshold = found;
    }
    return threshold;
}
