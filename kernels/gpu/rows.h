// Operations on each row by itself. The first axis of every grid here is the rows.
#pragma once

#include "collective.h"

ABI CONSTANT int ROW_THREADS = 256;

// Gives each thread one element of `y`, with the grid's second axis along the row.
template <class Value>
DEVICE void fill(const THREAD Target& y, Value value) {
    const int row = blockIdx.x, column = blockIdx.y * ROW_THREADS + threadIdx.x, count = *y.count;
    await_previous_kernel();
    if (row < count && column < y.width) y[row][column] = value(row, column);
}

// Makes the input of a product: normalized, in the order of its weights, padded with zeros, and in bf16.
ABI struct Prepare {
    View x;
    const GLOBAL int* count;
    Norm norm;
    // A row has this many `inputs` for each block of a block-diagonal matrix.
    int blocks;
    int inputs;
    // The input that each of the `padded` columns is, or -1. Null if they are in order.
    const GLOBAL int* columns;
    int padded;
    Rounded prepared;
};

// The grid is (rows, blocks). A thread takes several columns at a time, and waits for them together.
KERNEL(prepare, Prepare, 512, 2) {
    constexpr int BATCH = 8;
    const int row = blockIdx.x, count = *args.count, width = args.blocks * args.inputs;
    int places[BATCH];
    float weights[BATCH], values[BATCH];
    const auto look_up = [&](int first) {
        UNROLL for (int i = 0; i < BATCH; i++) {
            const int column = first + i * blockDim.x;
            const int input = args.columns && column < args.padded ? args.columns[column] : column;
            places[i] = input >= 0 && input < args.inputs ? int(blockIdx.y) * args.inputs + input : -1;
            weights[i] = args.norm.weight && places[i] >= 0 ? args.norm.weight[places[i]] : 1;
        }
    };
    look_up(threadIdx.x);
    await_previous_kernel();
    if (row >= count) return;

    const GLOBAL float* x = args.x[row];
    float factor = 1;
    if (args.norm.weight) {
        float squares = 0;
        for (int first = threadIdx.x; first < width; first += BATCH * blockDim.x) {
            UNROLL for (int i = 0; i < BATCH; i++) {
                const int at = first + i * blockDim.x;
                values[i] = at < width ? x[at] : 0;
            }
            UNROLL for (int i = 0; i < BATCH; i++) squares += values[i] * values[i];
        }
        factor = args.norm.factor(block_reduce<Sum>(squares), width);
    }
    const size_t start = (size_t(row) * args.blocks + blockIdx.y) * args.padded;
    for (int first = threadIdx.x; first < args.padded; first += BATCH * blockDim.x) {
        if (first > int(threadIdx.x)) look_up(first);
        UNROLL for (int i = 0; i < BATCH; i++) values[i] = places[i] >= 0 ? x[places[i]] * factor * weights[i] : 0;
        UNROLL for (int i = 0; i < BATCH; i++) {
            const int column = first + i * blockDim.x;
            if (column < args.padded) args.prepared.set(start + column, values[i]);
        }
    }
}

// The factor that normalizes a head, worked out by one warp.
DEVICE float head_factor(const THREAD Norm& norm, const GLOBAL float* head, int size) {
    float squares = 0;
    for (int i = lane(); i < size; i += WARP) squares += head[i] * head[i];
    return norm.factor(warp_reduce<Sum>(squares), size);
}

// A warp takes a head.
ABI struct NormalizeHeads {
    View x;
    Norm norm;
    int size;
    Target y;
};

KERNEL(row_norm, NormalizeHeads, ROW_THREADS, 1) {
    await_previous_kernel();
    const int row = blockIdx.x, start = (blockIdx.y * (ROW_THREADS / WARP) + warp()) * args.size;
    if (row >= *args.y.count || start >= args.y.width) return;
    const GLOBAL float* head = args.x[row] + start;
    const float factor = head_factor(args.norm, head, args.size);
    for (int i = lane(); i < args.size; i += WARP) args.y[row][start + i] = head[i] * factor * args.norm.weight[i];
}

ABI struct RotateEnds {
    View x;
    int head_size;
    Rotation rotation;
    Target y;
};

KERNEL(row_rotate_ends, RotateEnds, ROW_THREADS, 1) {
    fill(args.y, [&](int row, int column) {
        const int turned = column % args.head_size - (args.head_size - 2 * args.rotation.pairs);
        const GLOBAL float* x = args.x[row] + column;
        if (turned < 0) return *x;
        return *x * args.rotation.cos[row][turned / 2] +
               (turned % 2 ? x[-1] : -x[1]) * args.rotation.sin[row][turned / 2];
    });
}

ABI enum class Formula { Add, Affine, Sigmoid, SigmoidGate, SiluGate, SoftplusGate };

ABI struct Combine {
    Formula formula;
    View x;
    // Each element of `other` goes with this many of `x`.
    View other;
    int run;
    const GLOBAL float* bias;
    float scale;
    float offset;
    Target y;
};

KERNEL(row_combine, Combine, ROW_THREADS, 1) {
    fill(args.y, [&](int row, int column) {
        const float x = args.x[row][column], other = args.other.data ? args.other[row][column / args.run] : 0;
        switch (args.formula) {
            case Formula::Add: return x + other;
            case Formula::Affine: return x * other + args.bias[column];
            case Formula::Sigmoid: return sigmoid(x) * args.scale + args.offset;
            case Formula::SigmoidGate: return x * sigmoid(other);
            case Formula::SiluGate: return x * silu(other);
            default: return x * softplus(other);
        }
    });
}

ABI struct Select {
    View x;
    const GLOBAL int* rows;
    Target y;
};

KERNEL(row_select, Select, ROW_THREADS, 1) {
    fill(args.y, [&](int row, int column) { return args.x[args.rows[row]][column]; });
}

ABI struct JoinedPart {
    View x;
    int head_size;
};

ABI struct Join {
    const GLOBAL JoinedPart* parts;
    int head_size;
    Target y;
};

KERNEL(row_join, Join, ROW_THREADS, 1) {
    fill(args.y, [&](int row, int column) {
        const GLOBAL JoinedPart* part = args.parts;
        int at = column % args.head_size;
        while (at >= part->head_size) at -= part++->head_size;
        const View x = part->x;
        return x[row][column / args.head_size * part->head_size + at];
    });
}

// Rows of one width.
ABI struct Sources {
    const GLOBAL View* each;
    int count;
    int width;
    DEVICE View operator[](int index) const { return each[index]; }
};

ABI struct Blend {
    Sources sources;
    View weights;
    Target y;
};

KERNEL(row_blend, Blend, ROW_THREADS, 1) {
    fill(args.y, [&](int row, int column) {
        const int width = args.sources.width;
        const GLOBAL float* weights = args.weights[row] + column / width;
        float sum = 0;
        for (int i = 0; i < args.sources.count; i++) {
            sum += weights[i * (args.y.width / width)] * args.sources[i][row][column % width];
        }
        return sum;
    });
}

// By one thread.
template <class Pointer>
DEVICE void softmax_in_place(Pointer values, int count) {
    float peak = -INFINITY, total = 0;
    for (int i = 0; i < count; i++) peak = fmaxf(peak, values[i]);
    for (int i = 0; i < count; i++) total += values[i] = expf(values[i] - peak);
    for (int i = 0; i < count; i++) values[i] /= total;
}

ABI struct Weigh {
    Sources sources;
    Norm norm;
    Target y;
};

KERNEL(row_weigh, Weigh, ROW_THREADS, 1) {
    await_previous_kernel();
    const int row = blockIdx.x;
    if (row >= *args.y.count) return;
    const int count = args.sources.count, width = args.sources.width;
    for (int source = 0; source < count; source++) {
        const GLOBAL float* x = args.sources[source][row];
        float squares = 0, sum = 0;
        for (int i = threadIdx.x; i < width; i += ROW_THREADS) {
            squares += x[i] * x[i];
            sum += x[i] * args.norm.weight[i];
        }
        const float score = block_reduce<Sum>(sum) * args.norm.factor(block_reduce<Sum>(squares), width);
        if (threadIdx.x == 0) args.y[row][source] = score;
    }
    if (threadIdx.x == 0) softmax_in_place(args.y[row], count);
}

// The matrix is in shared memory, and a lane takes a line of it, so `side` is at most a warp.
ABI struct Sinkhorn {
    View logits;
    int side;
    int divisions;
    float eps;
    Target y;
};

KERNEL(row_sinkhorn, Sinkhorn, WARP, 1) {
    SHARED float* matrix = own_shared<float>();
    await_previous_kernel();
    const int row = blockIdx.x, side = args.side, line = lane(), length = line < side ? side : 0;
    if (row >= *args.y.count) return;
    SHARED float* own = matrix + line * side;
    for (int i = 0; i < length; i++) own[i] = args.logits[row][line * side + i];
    softmax_in_place(own, length);
    for (int i = 0; i < length; i++) own[i] += args.eps;
    for (int division = 0; division < args.divisions; division++) {
        __syncthreads();
        const int across = division % 2 ? side : 1, along = division % 2 ? 1 : side;
        float total = args.eps;
        for (int i = 0; i < length; i++) total += matrix[line * across + i * along];
        for (int i = 0; i < length; i++) matrix[line * across + i * along] /= total;
    }
    __syncthreads();
    for (int i = 0; i < length; i++) args.y[row][line * side + i] = own[i];
}
