// Tries each primitive against plain arithmetic. If a GPU and the emulator differ over one, this says which.
#pragma once

#include "trials.h"

// One warp writes the number of wrong results for each primitive.
ABI struct Probe {
    // 128 bytes of scratch.
    GLOBAL uint32_t* words;
    GLOBAL float* mistakes;
};

ABI CONSTANT int PROBE_SHARED_BYTES = 512;

// Small integers, which every format holds exactly.
DEVICE float probe_value(int row, int column) { return float((row * 7 + column * 3 + row * column) % 13 - 6); }

// `c` should be one more than the product of the first 16 rows of those values with the next 8, over `columns`.
DEVICE int product_mistakes(const THREAD float (&c)[4], int columns) {
    int mistakes = 0;
    UNROLL for (int i = 0; i < 4; i++) {
        float expected = 1;
        for (int k = 0; k < columns; k++) {
            expected += probe_value(fragment_row() + i / 2 * 8, k) * probe_value(16 + fragment_column() + i % 2, k);
        }
        mistakes += c[i] != expected;
    }
    return mistakes;
}

DEVICE int try_f16_product() {
    const auto four = [](int first_row) {
        const int row = first_row + fragment_row(), column = 4 * fragment_quarter();
        return uint2{pack_f16(probe_value(row, column), probe_value(row, column + 1)),
                     pack_f16(probe_value(row, column + 2), probe_value(row, column + 3))};
    };
    Pair left[4], right[2];
    left_of(left, four(0), four(8));
    right_of(right, four(16));
    float c[4] = {1, 1, 1, 1};
    mma_f16(c, left, right[0], right[1]);
    return product_mistakes(c, 16);
}

DEVICE int try_bf16_product() {
    SHARED bf16* rows = own_shared<bf16>();
    for (int row = 0; row < 8; row++) rows[row * WARP + lane()] = to_bf16(probe_value(16 + row, lane()));
    __syncthreads();
    Pair weights[2][4], inputs[4];
    load_inputs(inputs, rows, WARP);
    UNROLL for (int i = 0; i < 8; i++) {
        const int row = fragment_row() + i % 2 * 8, column = 8 * fragment_quarter() + i / 2 * 2;
        weights[i / 4][i % 4] = pair_of_bf16(pack_bf16(probe_value(row, column), probe_value(row, column + 1)));
    }
    float c[4] = {1, 1, 1, 1};
    UNROLL for (int i = 0; i < 2; i++) mma_bf16(c, weights[i], inputs[2 * i], inputs[2 * i + 1]);
    return product_mistakes(c, 32);
}

DEVICE int try_copies(GLOBAL uint32_t* words) {
    SHARED uint4* storage = own_shared<uint4>();
    words[lane()] = 100 + lane();
    __syncthreads();
    copy_async(storage + lane(), words + lane() % 8 * 4, lane() < 8);
    commit_copies();
    await_copies<0>();
    __syncthreads();
    const uint32_t other = lane() ^ 5;
    return storage[other].w != (other < 8 ? 103 + 4 * other : 0);
}

DEVICE int try_shuffles() {
    const int other = (5 * lane() + 3) % WARP;
    return shuffle(rank_of(lane(), lane()), other) != rank_of(other, other);
}

DEVICE int try_arithmetic(float one) {
    return (pack_bf16(one, -2 * one) != 0xc0003f80) + (pack_f16(one, -1e9f * one) != 0xfbff3c00) +
           (exp2f(-INFINITY * one) != 0) + (soft_cap(500 * one, 1) < 0.999f) + (fabsf(INFINITY * (one - 1)) < INFINITY);
}

// The order is that of `PRIMITIVES` in `probe.rs`.
KERNEL(probe, Probe, WARP, 1) {
    await_previous_kernel();
    GLOBAL float* next = args.mistakes;
    const auto report = [&](int own) {
        const int total = warp_reduce<Sum>(own);
        if (lane() == 0) *next++ = total;
        __syncthreads();
    };
    // Depends on the lane, so that the compiler can't work things out instead of the GPU.
    const float one = rintf(sigmoid(100 + lane()));
    report(try_shuffles());
    report(try_f16_product());
    report(try_bf16_product());
    report(try_matrix_loads());
    report(try_copies(args.words));
    report(try_arithmetic(one));
    report(try_unpacking(one));
}
