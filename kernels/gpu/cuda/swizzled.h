// Right operands for warpgroups, in shared memory: panels, which have a line of 64 elements for each of their rows.
#pragma once

#include "collective.h"

// Tensor cores find the 16-byte pieces of each line permuted by its number, in a pattern that repeats after this.
ABI CONSTANT int SWIZZLE_BYTES = 1024;
constexpr int LINE_BYTES = 128, LINE_ELEMENTS = LINE_BYTES / 2, LINE_PIECES = LINE_BYTES / 16;

// They take `SWIZZLE_BYTES` more than their size, to be aligned.
template <int ROWS>
class Panels {
    uint8_t* const start = own_shared<uint8_t>() + -shared_address(own_shared<uint8_t>()) % SWIZZLE_BYTES;

public:
    // Eight threads copy each line, so a thread's rows are `threadIdx.x / 8` and on from there, by multiples of eight.
    static DEVICE int own_row() { return threadIdx.x / LINE_PIECES; }
    static DEVICE int own_piece() { return threadIdx.x % LINE_PIECES; }

    DEVICE uint8_t* own_place(int panel, int rows_on) const {
        const int own = own_row() * LINE_BYTES + (own_piece() ^ own_row() % 8) * 16;
        return start + own + (panel * ROWS + rows_on) * LINE_BYTES;
    }

    // Describes what begins at an element of a row, which is a multiple of eight. The fields are that address, the
    // stride of eight rows twice over, and the kind of swizzle.
    DEVICE uint64_t operand(int panel, int row, int element) const {
        constexpr uint32_t STRIDE = SWIZZLE_BYTES / 16;
        const uint32_t at = shared_address(start) / 16 + (panel * ROWS + row) * LINE_PIECES + element / 8;
        return uint64_t(STRIDE | 1 << 30) << 32 | (at + (STRIDE << 16));
    }
};

template <class T, int COUNT>
DEVICE void pin(T (&values)[COUNT]) {
    UNROLL for (int i = 0; i < COUNT; i++) pin(values[i]);
}
