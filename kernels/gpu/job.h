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
    // The results go to whichever of these has memory. `next_x` is for another product.
    Target y;
    Rounded next_x;
    // For a few rows: `1 << strip_shift` warps share a strip.
    int strip_shift;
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
        block = args.splits > 1 ? blockIdx.z / args.splits : blockIdx.z;
        const bool is_routed = args.row_tiles != nullptr;
        if (is_routed) await_previous_kernel();
        const int first = blockIdx.y * tile_rows;
        rows = RowTile{block, first, tile_rows};
        if (is_routed) rows = args.row_tiles[blockIdx.y];
        place = args.places ? args.places[rows.matrix] : rows.matrix;
        if (!is_idle()) prefetch(*this);
        if (is_routed) return;
        rows.count = min(tile_rows, *args.y.count - first);
        await_previous_kernel();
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

    // Finishes and writes the block's results, from `sum(row, output)`. A thread keeps to one output, and takes `BATCH`
    // rows at a time so as to wait for their residuals together.
    template <int BATCH, class Sum>
    DEVICE void write(int strips, Sum sum) const {
        constexpr int HALF = STRIP_OUTPUTS / 2;
        const bool is_paired = args.gating.curve != Curve::None && !args.gates.data;
        // Dividing would take longer than all the rest, for a few rows.
        const int columns = strips * STRIP_OUTPUTS >> is_paired, shift = __popc(columns - 1),
                  step = blockDim.x >> shift;
        const int own = threadIdx.x & (columns - 1), upper = is_paired ? own + own / HALF * HALF : own;
        const int output = blockIdx.x * columns + own, column = block * args.outputs + output;
        if (output >= args.outputs || int(threadIdx.x >> shift) >= rows.count) return;
        const size_t strip = size_t(rows.matrix) * args.weights.strips + blockIdx.x * strips;
        const GLOBAL float* bias = args.bias + strip * STRIP_OUTPUTS + upper;
        const float upper_bias = args.bias ? bias[0] : 0, lower_bias = args.bias && is_paired ? bias[HALF] : 0;

        for (int first = threadIdx.x >> shift; first < rows.count; first += BATCH * step) {
            float residuals[BATCH], values[BATCH];
            const auto row = [&](int i) { return min(first + i * step, rows.count - 1); };
            UNROLL for (int i = 0; i < BATCH; i++) {
                residuals[i] = args.residual.data ? args.residual[rows.first + row(i)][column] : 0;
                values[i] = sum(row(i), upper) + upper_bias;
            }
            if (args.gating.curve != Curve::None) {
                UNROLL for (int i = 0; i < BATCH; i++) {
                    const float gate = is_paired ? values[i] : args.gates[rows.first + row(i)][column];
                    values[i] =
                        activate(args.gating, gate, is_paired ? sum(row(i), upper + HALF) + lower_bias : values[i]);
                }
            }
            UNROLL for (int i = 0; i < BATCH; i++) {
                if (first + i * step >= rows.count) break;
                const size_t at = size_t(rows.first + first + i * step) * args.y.width + column;
                const float value = values[i] * args.scale + residuals[i];
                if (args.next_x.data) args.next_x.set(at, value);
                if (args.y.data) args.y.data[at] = value;
            }
        }
    }
};
