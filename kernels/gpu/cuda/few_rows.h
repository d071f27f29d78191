// A warp's sums for a strip and a few rows, which cost a tensor core no more than one.
#pragma once

#include "operands.h"

template <int MOST_ROWS>
class FewRows {
    static_assert(MOST_ROWS == 8);

    const uint4* x;
    // Two sums, so that one product needn't wait for the last.
    float sums[2][4] = {};

public:
    // `row` gives the inputs of any row up to `MOST_ROWS`, though fewer may count.
    template <class Row>
    DEVICE FewRows(int, Row row) : x(reinterpret_cast<const uint4*>(row(fragment_row())) + fragment_quarter()) {}

    DEVICE void add(const Pair (&weights)[2][4], int span) {
        const uint4 inputs = x[span * 4];
        mma_bf16(sums[0], weights[0], inputs.x, inputs.y);
        mma_bf16(sums[1], weights[1], inputs.z, inputs.w);
    }

    // One of the lane's four, in the order of a tensor core's result.
    DEVICE float sum(int i) const { return sums[0][i] + sums[1][i]; }
};
