// Tries each primitive against plain arithmetic. If a card and the emulator differ over one, this says which.
#pragma once

#include "collective.cuh"

// One warp writes the number of wrong results for each primitive.
ABI struct Probe {
    // 128 bytes of scratch.
    uint32_t* words;
    float* mistakes;
};

// Small integers, which every format holds exactly.
DEVICE float probe_value(int row, int column) { return float((row * 7 + column * 3 + row * column) % 13 - 6); }

template <class Pack, class Mma>
DEVICE int probe_mma(Pack pack, Mma mma) {
    const int g = fragment_row(), t = fragment_column();
    const auto pair = [&](int row, int column) { return pack(probe_value(row, column), probe_value(row, column + 1)); };
    const uint32_t a[4] = {pair(g, t), pair(g + 8, t), pair(g, t + 8), pair(g + 8, t + 8)};
    float c[4] = {1, 1, 1, 1};
    mma(c, a, pair(16 + g, t), pair(16 + g, t + 8));
    int mistakes = 0;
    UNROLL for (int i = 0; i < 4; i++) {
        float expected = 1;
        for (int k = 0; k < 16; k++) expected += probe_value(g + i / 2 * 8, k) * probe_value(16 + t + i % 2, k);
        mistakes += c[i] != expected;
    }
    return mistakes;
}

DEVICE int probe_matrix_loads() {
    SHARED(storage, uint4[WARP]);
    auto* elements = reinterpret_cast<uint16_t*>(storage);
    for (int i = lane(); i < 8 * WARP; i += WARP) elements[i] = i;
    __syncthreads();
    uint32_t plain[4], transposed[4];
    load_matrices(plain, storage + lane());
    load_matrices_transposed(transposed, storage + lane());
    int mistakes = 0;
    UNROLL for (int i = 0; i < 4; i++) {
        const uint32_t along = 64 * i + 8 * fragment_row() + fragment_column();
        const uint32_t down = 64 * i + 8 * fragment_column() + fragment_row();
        mistakes += (plain[i] != (along | (along + 1) << 16)) + (transposed[i] != (down | (down + 8) << 16));
    }
    return mistakes;
}

DEVICE int probe_copies(uint32_t* words) {
    SHARED(storage, uint4[WARP]);
    words[lane()] = 100 + lane();
    __syncthreads();
    copy_async(storage + lane(), words + lane() % 8 * 4, lane() < 8);
    commit_copies();
    await_copies<0>();
    __syncthreads();
    const uint32_t other = lane() ^ 5;
    return storage[other].w != (other < 8 ? 103 + 4 * other : 0);
}

DEVICE int probe_arithmetic() {
    // Depends on the lane, so that the compiler can't work it out instead of the card.
    const float one = lane() < WARP ? sigmoid(100 + lane()) : 0;
    const uint32_t subnormals = pack_bf16(one, one) >> 7 & 0x00400040;
    return (pack_bf16(one, -2 * one) != 0xc0003f80) + (pack_f16(one, -1e9f * one) != 0xfbff3c00) +
           (fma_bf16(subnormals, 0x7e807f00, 0x3f800000) != 0x3fc03f80) +
           (mask_and_set(lane() | 0xff00, 0x0f0f, 0x43000000) != (0x43000f00 | lane() % 16));
}

// The order is that of `PRIMITIVES` in `probe.rs`.
KERNEL(probe, Probe, WARP, 1) {
    await_previous_kernel();
    const int mistakes[] = {
        probe_mma([](float a, float b) { return pack_f16(a, b); }, [](auto&&... operands) { mma_f16(operands...); }),
        probe_mma([](float a, float b) { return pack_bf16(a, b); }, [](auto&&... operands) { mma_bf16(operands...); }),
        probe_matrix_loads(),
        probe_copies(args.words),
        probe_arithmetic(),
    };
    float* next = args.mistakes;
    UNROLL for (const int own : mistakes) {
        const int total = warp_reduce<Sum>(own);
        if (lane() == 0) *next++ = total;
    }
}
