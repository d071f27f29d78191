// Types and small functions that many kernels share.
#pragma once

#include "primitives.h"

#define ABI

ABI CONSTANT int WARP = 32;
CONSTANT int PAGE_TOKENS = 16;
CONSTANT float LOG2_E = 1.442695041f;

// Only ever converted in pairs, or moved.
using f16 = uint16_t;
using bf16 = uint16_t;

DEVICE f16 to_f16(float x) { return f16(pack_f16(x, 0)); }
DEVICE bf16 to_bf16(float x) { return bf16(pack_bf16(x, 0)); }

// Rows of activations, which may be some columns of wider ones.
ABI struct View {
    const GLOBAL float* data;
    uint64_t stride;
    DEVICE const GLOBAL float* operator[](int row) const { return data + row * stride; }
};

// Fresh rows. Their count is in memory, not among the arguments, so that one graph serves a range of counts.
ABI struct Target {
    GLOBAL float* data;
    int width;
    const GLOBAL int* count;
    DEVICE GLOBAL float* operator[](int row) const { return data + size_t(row) * width; }
};

// Activations as a product takes them, in rows of whole tiles.
ABI struct Rounded {
    GLOBAL bf16* data;
    // Other kernels' lanes read their own eight inputs of a span. Warpgroups' tensor cores deal pairs to lanes in turn.
    bool for_warpgroups;
    DEVICE void set(size_t index, float value) const {
        const uint32_t swapped = (uint32_t(index) ^ uint32_t(index) >> 2) & 0b110;
        data[for_warpgroups ? index ^ (swapped | swapped << 2) : index] = to_bf16(value);
    }
};

// An RMS norm, or none if it has no weight.
ABI struct Norm {
    const GLOBAL float* weight;
    float eps;
    DEVICE float factor(float squares, int size) const { return rsqrtf(squares / size + eps); }
};

// For each row, a cosine and a sine for each pair of elements.
ABI struct Rotation {
    View cos;
    View sin;
    int pairs;
};

DEVICE int lane() { return threadIdx.x % WARP; }
DEVICE int warp() { return threadIdx.x / WARP; }
DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }

// One of the two halves of a word.
DEVICE float bf16_in(uint32_t pair, int index) { return __uint_as_float(index ? pair & 0xffff0000 : pair << 16); }

DEVICE float sigmoid(float x) { return 1 / (1 + quick_exp2(-x * LOG2_E)); }
DEVICE float silu(float x) { return x * sigmoid(x); }
DEVICE float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

// A cap of zero is none.
DEVICE float soft_cap(float x, float cap) { return cap == 0 ? x : cap * tanhf(x / cap); }
