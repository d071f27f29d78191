// What becomes of the sums of a tile of rows: they are joined with those of other splits, and written.
#pragma once

#include "collective.h"
#include "job.h"

// After each row of sums in shared memory, to put neighbours in different banks.
ABI CONSTANT int SUMS_PADDING = 4;

// The tiles of inputs that a block takes.
struct Share {
    int first, end;
};

DEVICE Share share_of(const THREAD Product& args) {
    const int split = blockIdx.z % args.splits, tiles = args.weights.strip_tiles;
    return {tiles * split / args.splits, tiles * (split + 1) / args.splits};
}

// Adds up the sums of the blocks that share outputs, in a fixed order. True in the one block that then has them.
template <int COUNT>
DEVICE bool gather_splits(const THREAD Product& args, THREAD float (&sums)[COUNT][4]) {
    const int group = (blockIdx.z / args.splits * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    const auto partial = [&](int split, int i) {
        return reinterpret_cast<GLOBAL float4*>(args.partials) +
               ((group * args.splits + split) * COUNT + i) * blockDim.x + threadIdx.x;
    };
    UNROLL for (int i = 0; i < COUNT; i++) {
        publish(partial(blockIdx.z % args.splits, i), float4{sums[i][0], sums[i][1], sums[i][2], sums[i][3]});
        UNROLL for (int j = 0; j < 4; j++) sums[i][j] = 0;
    }
    if (!is_last_to_arrive(args.arrivals + group, args.splits)) return false;
    for (int split = 0; split < args.splits; split++) {
        UNROLL for (int i = 0; i < COUNT; i++) {
            const float4 part = read_published(partial(split, i));
            sums[i][0] += part.x, sums[i][1] += part.y, sums[i][2] += part.z, sums[i][3] += part.w;
        }
    }
    return true;
}

// Each warp has `WARP_STRIPS` strips, and a tensor core's result for each of them in each eight rows. They pass through
// the start of shared memory, so that neighbouring threads write neighbouring outputs.
template <int STRIPS, int WARP_STRIPS, int COUNT>
DEVICE void write_tile(const THREAD Job& job, const THREAD float (&sums)[COUNT][4]) {
    const auto shared = [](int row, int output) {
        return own_shared<float>() + row * (STRIPS * STRIP_OUTPUTS + SUMS_PADDING) + output;
    };
    __syncthreads();
    UNROLL for (int i = 0; i < COUNT; i++) {
        const int row = i / WARP_STRIPS * 8 + fragment_column();
        const int output = (warp() * WARP_STRIPS + i % WARP_STRIPS) * STRIP_OUTPUTS + fragment_row();
        UNROLL for (int j = 0; j < 4; j++) * shared(row + j % 2, output + j / 2 * 8) = sums[i][j];
    }
    __syncthreads();
    job.write<16>(STRIPS, [&](int row, int output) { return *shared(row, output); });
}
