// The probe's trials of NVIDIA's instructions.
#pragma once

#include "collective.h"
#include "operands.h"

DEVICE int try_matrix_loads() {
    uint4* storage = own_shared<uint4>();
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

DEVICE int try_unpacking(float one) {
    const uint32_t subnormals = pack_bf16(one, one) >> 7 & 0x00400040;
    return (fma_bf16(subnormals, 0x7e807f00, 0x3f800000) != 0x3fc03f80) +
           (mask_and_set(lane() | 0xff00, 0x0f0f, 0x43000000) != (0x43000f00 | lane() % 16));
}
