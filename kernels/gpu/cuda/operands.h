// The operands of tensor cores, as the shared kernels see them.
//
// A lane has a pair of neighbours from each 8x8 part of a matrix. The inner index of a product may be in any order so
// long as both operands agree, so each way to make a left operand names the right one that goes with it.
#pragma once

#include "common.h"

// Two f16 or two bf16.
using Pair = uint32_t;

// The bits of a lane's number that choose its row, and those that choose its quarter of that row.
constexpr int ROW_BITS = 0b11100, QUARTER_BITS = 0b00011;
DEVICE int fragment_row() { return lane() / 4; }
DEVICE int fragment_quarter() { return lane() % 4; }
DEVICE int fragment_column() { return 2 * fragment_quarter(); }
DEVICE int lane_with(int row, int quarter) { return row * 4 + quarter; }

DEVICE Pair pair_of_bf16(uint32_t bits) { return bits; }
DEVICE float weight_in(Pair pair, int index) { return bf16_in(pair, index); }

// From the lane's quarter of 16 columns, in its upper and lower rows. Goes with `right_of`.
DEVICE void left_of(Pair (&to)[4], uint2 upper, uint2 lower) {
    to[0] = upper.x, to[1] = lower.x, to[2] = upper.y, to[3] = lower.y;
}

// The transpose of eight such rows.
DEVICE void right_of(Pair (&to)[2], uint2 row) { to[0] = row.x, to[1] = row.y; }

// 16 rows of 16 columns. Goes with what `Entries` loads.
DEVICE void load_left(Pair (&to)[4], const f16* corner, int stride) {
    load_matrices(to, corner + lane() % 16 * stride + lane() / 16 * 8);
}

// The transpose of 8 rows of 32 inputs, as two right operands. Goes with what `Tile` unpacks.
DEVICE void load_inputs(Pair (&to)[4], const bf16* corner, int stride) {
    const uint4 inputs = reinterpret_cast<const uint4*>(corner + fragment_row() * stride)[fragment_quarter()];
    to[0] = inputs.x, to[1] = inputs.y, to[2] = inputs.z, to[3] = inputs.w;
}
