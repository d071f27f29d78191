// Types and small functions that many kernels share.
#pragma once

#ifdef __CUDACC__
#include "primitives.cuh"
#else
#include "emulator/primitives.h"
#endif

#include <math.h>

#define ABI

ABI constexpr int WARP = 32;
constexpr int PAGE_TOKENS = 16;
constexpr float LOG2_E = 1.442695041f;

// Only ever converted in pairs, or moved.
using f16 = uint16_t;
using bf16 = uint16_t;

// Rows of activations, which may be some columns of wider ones.
ABI struct View {
    const float* data;
    size_t stride;
    DEVICE const float* operator[](int row) const { return data + row * stride; }
};

// Fresh rows. Their count is in memory, not among the arguments, so that one graph serves a range of counts.
ABI struct Target {
    float* data;
    int width;
    const int* count;
    DEVICE float* operator[](int row) const { return data + size_t(row) * width; }
};

// An RMS norm, or none if it has no weight.
ABI struct Norm {
    const float* weight;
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

// A lane's first row, and first column, in the result of a tensor-core product.
DEVICE int fragment_row() { return lane() / 4; }
DEVICE int fragment_column() { return lane() % 4 * 2; }

DEVICE f16 to_f16(float x) { return f16(pack_f16(x, 0)); }
DEVICE bf16 to_bf16(float x) { return bf16(pack_bf16(x, 0)); }
DEVICE float from_bf16(uint32_t bits) { return __uint_as_float(bits << 16); }

DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }
DEVICE float silu(float x) { return x * sigmoid(x); }
DEVICE float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

// A cap of zero is none.
DEVICE float soft_cap(float x, float cap) { return cap == 0 ? x : cap * tanhf(x / cap); }
