// A warp's sums for a strip and a few rows, which cost a tensor core no more than one.
#pragma once

#include "tile.h"

template <int MOST_ROWS>
class FewRows {
    static_assert(MOST_ROWS == 8);

    const uint4* x;
    float sums[4] = {};

public:
    // `row` gives the inputs of any row up to `MOST_ROWS`, though fewer may count.
    template <class Row>
    DEVICE FewRows(int, Row row) : x(reinterpret_cast<const uint4*>(row(fragment_row())) + fragment_quarter()) {}

    template <Format FORMAT>
    DEVICE void add(const Matrices& matrices, const Tile<FORMAT>& tile, int index) {
        uint4 inputs[TILE_SPANS];
        UNROLL for (int span = 0; span < TILE_SPANS; span++) inputs[span] = x[(index * TILE_SPANS + span) * 4];
        const auto multiply = [&](float (&to)[4], auto unpack) {
            UNROLL for (int span = 0; span < TILE_SPANS; span++) {
                Pair weights[2][4];
                unpack(weights, span);
                mma_bf16(to, weights[0], inputs[span].x, inputs[span].y);
                mma_bf16(to, weights[1], inputs[span].z, inputs[span].w);
            }
        };
        if (FORMAT == Format::Bf16 || 1 << matrices.scale_shift < TILE_SPANS) {
            return multiply(sums, [&](Pair(&weights)[2][4], int span) { tile.unpack(weights, span); });
        }
        // Unpacking all but keeps up with memory. With one scale for the tile, it is enough to scale the sums.
        float unscaled[4] = {};
        multiply(unscaled, [&](Pair(&weights)[2][4], int span) {
            UNROLL for (int i = 0; i < 8; i++) {
                weights[i / 4][i % 4] = unscaled_weights_of<FORMAT>(tile.codes(8 * span + i), tile.offsets, i % 2);
            }
        });
        UNROLL for (int i = 0; i < 4; i++) sums[i] += unscaled[i] * bf16_in(tile.scales, i / 2);
    }

    // One of the lane's four, in the order of a tensor core's result.
    DEVICE float sum(int i) const { return sums[i]; }
};
