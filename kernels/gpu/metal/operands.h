// What `../cuda/operands.h` describes, on 8x8 SIMD-group matrices of floats.
//
// A lane has two neighbours in a row of each, as on a tensor core. But the lanes are numbered differently, and a right
// operand isn't held transposed. The specification leaves that layout open, so the probe tests it.
#pragma once

#include "common.h"

using Pair = float2;

CONSTANT int ROW_BITS = 0b10110;
CONSTANT int QUARTER_BITS = 0b01001;
DEVICE int fragment_row() { return lane() / 16 * 4 + lane() / 2 % 4; }
DEVICE int fragment_quarter() { return lane() / 8 % 2 * 2 + lane() % 2; }
DEVICE int fragment_column() { return 2 * fragment_quarter(); }
DEVICE int lane_with(int row, int quarter) { return row / 4 * 16 + quarter / 2 * 8 + row % 4 * 2 + quarter % 2; }

DEVICE Pair pair_of_bf16(uint32_t bits) { return Pair(bf16_in(bits, 0), bf16_in(bits, 1)); }
DEVICE Pair pair_of_f16(uint32_t bits) { return Pair(as_type<half2>(bits)); }
DEVICE float weight_in(Pair pair, int index) { return index ? pair.y : pair.x; }

DEVICE metal::simdgroup_float8x8 matrix_of(Pair pair) {
    metal::simdgroup_float8x8 matrix;
    matrix.thread_elements()[0] = pair.x;
    matrix.thread_elements()[1] = pair.y;
    return matrix;
}

// `c += a * b`, of shapes 16x8, 16x16 and 16x8. The parts of `a` go down its left half, and then down its right.
DEVICE void mma_f16(thread float (&c)[4], const thread Pair (&a)[4], Pair b0, Pair b1) {
    UNROLL for (int i = 0; i < 4; i++) {
        const int at = i % 2 * 2;
        auto left = matrix_of(a[i]), right = matrix_of(i < 2 ? b0 : b1), sums = matrix_of(Pair(c[at], c[at + 1]));
        metal::simdgroup_multiply_accumulate(sums, left, right, sums);
        c[at] = sums.thread_elements()[0], c[at + 1] = sums.thread_elements()[1];
    }
}

DEVICE void mma_bf16(thread float (&c)[4], const thread Pair (&a)[4], Pair b0, Pair b1) { mma_f16(c, a, b0, b1); }

// Operands in f16 have the even places of the inner index in their first parts, and the odd ones in their second. So a
// lane reads neighbours from either side of a product.
DEVICE void unzip(thread Pair& even, thread Pair& odd, uint32_t first, uint32_t second) {
    const Pair a = pair_of_f16(first), b = pair_of_f16(second);
    even = Pair(a.x, b.x), odd = Pair(a.y, b.y);
}

DEVICE void left_of(thread Pair (&to)[4], uint2 upper, uint2 lower) {
    unzip(to[0], to[2], upper.x, upper.y);
    unzip(to[1], to[3], lower.x, lower.y);
}

DEVICE void right_of(thread Pair (&to)[2], uint2 row) {
    uint32_t words[2];
    UNROLL for (int i = 0; i < 2; i++) {
        const uint2 other = shuffle(row, lane_with(fragment_column() + i, fragment_row() / 2));
        words[i] = fragment_row() % 2 ? other.y : other.x;
    }
    unzip(to[0], to[1], words[0], words[1]);
}

DEVICE void load_left(thread Pair (&to)[4], const threadgroup f16* corner, int stride) {
    const threadgroup f16* upper = corner + fragment_row() * stride + 4 * fragment_quarter();
    left_of(to, *reinterpret_cast<const threadgroup uint2*>(upper),
            *reinterpret_cast<const threadgroup uint2*>(upper + 8 * stride));
}

DEVICE void load_inputs(thread Pair (&to)[4], const threadgroup bf16* corner, int stride) {
    const threadgroup bf16* start = corner + fragment_column() * stride + fragment_row() / 2 * 8;
    const uint4 first = *reinterpret_cast<const threadgroup uint4*>(start);
    const uint4 second = *reinterpret_cast<const threadgroup uint4*>(start + stride);
    const int own = fragment_row() % 2;
    UNROLL for (int i = 0; i < 4; i++) to[i] = Pair(bf16_in(first[i], own), bf16_in(second[i], own));
}
