// A warp's sums for a strip and a few rows. Apple's matrices run on the ordinary arithmetic units, where padding one
// row to eight would take eight times the work, so each lane multiplies its own weights with only the rows that count.
#pragma once

#include "collective.h"
#include "tile.h"

template <int MOST_ROWS>
class FewRows {
    const int count;
    const device uint4* x[MOST_ROWS];
    // For the lane's upper output and its lower one, over its quarter of the inputs.
    float sums[MOST_ROWS][2] = {};

    DEVICE void add_span(const thread Pair (&weights)[2][4], int span) {
        UNROLL for (int row = 0; row < MOST_ROWS; row++) {
            if (row >= count) break;
            const uint4 inputs = x[row][span * 4];
            UNROLL for (int i = 0; i < 8; i++) {
                const Pair weight = weights[i / 4][i % 4], input = pair_of_bf16(inputs[i / 2]);
                sums[row][i % 2] = metal::fma(weight.y, input.y, metal::fma(weight.x, input.x, sums[row][i % 2]));
            }
        }
    }

public:
    template <class Row>
    DEVICE FewRows(int count, Row row) : count(count) {
        UNROLL for (int i = 0; i < MOST_ROWS; i++) {
            x[i] = reinterpret_cast<const device uint4*>(row(i)) + fragment_quarter();
        }
    }

    template <Format FORMAT>
    DEVICE void add(const thread Matrices&, const thread Tile<FORMAT>& tile, int index) {
        UNROLL for (int span = 0; span < TILE_SPANS; span++) {
            Pair weights[2][4];
            tile.unpack(weights, span);
            add_span(weights, index * TILE_SPANS + span);
        }
    }

    // The whole warp must call this.
    DEVICE float sum(int i) const {
        float own = 0;
        UNROLL for (int quarter = 0; quarter < MOST_ROWS / 2; quarter++) {
            const int row = 2 * quarter + i % 2;
            if (row >= count) break;
            const float total = warp_reduce<Sum, QUARTER_BITS>(sums[row][i / 2]);
            if (quarter == fragment_quarter()) own = total;
        }
        return own;
    }
};
