// The probe's trials of what Metal's specification leaves open.
#pragma once

#include "collective.h"
#include "unpack.h"

// Whether the lanes have the elements that `operands.h` says.
DEVICE int try_matrix_loads() {
    threadgroup float* elements = own_shared<float>();
    for (int i = lane(); i < 64; i += WARP) elements[i] = i;
    __syncthreads();
    metal::simdgroup_float8x8 matrix;
    metal::simdgroup_load(matrix, elements, 8);
    const float first = 8 * fragment_row() + fragment_column();
    return (matrix.thread_elements()[0] != first) + (matrix.thread_elements()[1] != first + 1);
}

// The least codes of small floats pass through subnormal f16.
DEVICE int try_unpacking(float one) {
    const uint32_t codes = twice(uint32_t(one));
    return (levels<Format::E2m1>(codes).x != 0.5f) + (levels<Format::E4m3>(codes).y != 1.0f / 512);
}
