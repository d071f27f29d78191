// The arguments of a product, and what one block makes of them.
#pragma once

#include "activation.h"
#include "tile.h"

// Consecutive rows that meet one matrix.
struct RowTile {
    int matrix;
    int first;
    int count;
};

// The grid is (groups of strips, tiles of rows, blocks of a block-diagonal matrix times `splits`).
ABI struct Product {
    Matrices weights;
    // Each matrix's place among `weights`, or -1 if it has another layout. Null if all are in their places.
    const GLOBAL int* places;
    // `[matrix][strip][16]`, or null.
    const GLOBAL float* bias;
    // `[row][block][padded input]`
    const GLOBAL bf16* x;
    int blocks;
    // For experts: what each tile of rows is, and, unless null, the row of `x` behind each row.
    const GLOBAL RowTile* row_tiles;
    const GLOBAL int* sources;
    // With a curve, the results are gated: by `gates`, or else each strip's lower half by its upper half.
    Gating gating;
    View gates;
    int outputs;
    float scale;
    View residual;
    // The results go to `y`, or else to `next_x`, ready for another product.
    Target y;
    GLOBAL bf16* next_x;
    // How many blocks share the inputs of each output.
    int splits;
    GLOBAL float* partials;
    GLOBAL int* arrivals;
};

// A block's rows and matrix.
class Job {
    const THREAD Product& args;
    RowTile rows;
    int block, place;

public:
    // Experts' weights are known only once they are routed. Others are `prefetch`ed while the last kernel still runs.
    template <class Prefetch>
    DEVICE Job(const THREAD Product& args, int tile_rows, Prefetch prefetch) THREAD : args(args) {
        block = blockIdx.z / args.splits;
        const bool is_routed = args.row_tiles != nullptr;
        if (is_routed) await_previous_kernel();
        rows = RowTile{block, int(blockIdx.y) * tile_rows, tile_rows};
        if (is_routed) rows = args.row_tiles[blockIdx.y];
        place = args.places ? args.places[rows.matrix] : rows.matrix;
        if (!is_idle()) prefetch(*this);
        if (is_routed) return;
        await_previous_kernel();
        rows.count = min(tile_rows, *args.y.count - rows.first);
    }

    DEVICE bool is_idle() const { return rows.count <= 0 || place < 0; }
    DEVICE int row_count() const { return rows.count; }

    // Strips and rows past the end stand for the last, so that loops need no guards. Their results are dropped.
    DEVICE const GLOBAL uint8_t* strip(int index) const {
        return args.weights.strip(place, min(index, args.weights.strips - 1));
    }

    DEVICE const GLOBAL bf16* x(int index) const {
        const int row = rows.first + min(index, rows.count - 1);
        const size_t source = args.sources ? args.sources[row] : row;
        return args.x + (source * args.blocks + block) * args.weights.strip_tiles * TILE_INPUTS;
    }

    // Writes a tensor core's result: a strip's outputs for eight rows.
    DEVICE void write(int strip, int first_row, const THREAD float (&sums)[4]) const {
        if (strip >= args.weights.strips) return;
        const int upper = strip * STRIP_OUTPUTS + fragment_row(), lower = upper + 8;
        const GLOBAL float* bias = args.bias + size_t(rows.matrix) * args.weights.strips * STRIP_OUTPUTS;
        const float upper_bias = args.bias ? bias[upper] : 0, lower_bias = args.bias ? bias[lower] : 0;
        UNROLL for (int i = 0; i < 2; i++) {
            const int row = first_row + fragment_column() + i;
            if (row >= rows.count) return;
            const float above = sums[i] + upper_bias, below = sums[2 + i] + lower_bias;
            if (args.gating.curve == Curve::None || args.gates.data) {
                write_one(rows.first + row, upper, above);
                write_one(rows.first + row, lower, below);
            } else {
                write_one(rows.first + row, strip * 8 + fragment_row(), activate(args.gating, above, below));
            }
        }
    }

private:
    DEVICE void write_one(int row, int output, float value) const {
        if (output >= args.outputs) return;
        const int column = block * args.outputs + output;
        if (args.gates.data) value = activate(args.gating, args.gates[row][column], value);
        value = value * args.scale + (args.residual.data ? args.residual[row][column] : 0);
        if (args.next_x) {
            args.next_x[size_t(row) * args.y.width + column] = to_bf16(value);
        } else {
            args.y[row][column] = value;
        }
    }
};
