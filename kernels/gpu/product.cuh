// Products of bf16 activations with packed weights.
//
// Weights are a tensor core's left operand and activations its right, so that rows come in eights, not sixteens, and
// unpacked weights serve any number of rows. A strip belongs to one warp, so weights go straight to its registers.
#pragma once

#include "activation.cuh"
#include "collective.cuh"
#include "tile.cuh"

// The rows that a block of each kind takes, and its strips.
ABI constexpr int FEW_ROWS = 8;
ABI constexpr int SOME_ROWS = 32;
ABI constexpr int SOME_STRIPS = 8;
ABI constexpr int MANY_ROWS = 64;
ABI constexpr int MANY_STRIPS = 16;

ABI constexpr int PRODUCT_STAGES = 3;
// A tile's inputs in shared memory. The padding puts neighbouring rows in different banks.
ABI constexpr int STAGED_INPUTS = TILE_INPUTS + SPAN_INPUTS;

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
    const int* places;
    // `[matrix][strip][16]`, or null.
    const float* bias;
    // `[row][block][padded input]`
    const bf16* x;
    int blocks;
    // For experts: what each tile of rows is, and, unless null, the row of `x` behind each row.
    const RowTile* row_tiles;
    const int* sources;
    // With a curve, the results are gated: by `gates`, or else each strip's lower half by its upper half.
    Gating gating;
    View gates;
    int outputs;
    float scale;
    View residual;
    // The results go to `y`, or else to `next_x`, ready for another product.
    Target y;
    bf16* next_x;
    // How many blocks share the inputs of each output.
    int splits;
    float* partials;
    int* arrivals;
};

// A block's rows and matrix.
class Job {
    const Product& args;
    RowTile rows;
    int block, place;

public:
    // Experts' weights are known only once they are routed. Others are `prefetch`ed while the last kernel still runs.
    template <class Prefetch>
    DEVICE Job(const Product& args, int tile_rows, Prefetch prefetch) : args(args), block(blockIdx.z / args.splits) {
        const bool is_routed = args.row_tiles;
        if (is_routed) await_previous_kernel();
        rows = is_routed ? args.row_tiles[blockIdx.y] : RowTile{block, int(blockIdx.y) * tile_rows, tile_rows};
        place = args.places ? args.places[rows.matrix] : rows.matrix;
        if (!is_idle()) prefetch(*this);
        if (is_routed) return;
        await_previous_kernel();
        rows.count = min(tile_rows, *args.y.count - rows.first);
    }

    DEVICE bool is_idle() const { return rows.count <= 0 || place < 0; }
    DEVICE int row_count() const { return rows.count; }

    // Strips and rows past the end stand for the last, so that loops need no guards. Their results are dropped.
    DEVICE const uint8_t* strip(int index) const {
        return args.weights.strip(place, min(index, args.weights.strips - 1));
    }

    DEVICE const bf16* x(int index) const {
        const int row = rows.first + min(index, rows.count - 1);
        const size_t source = args.sources ? args.sources[row] : row;
        return args.x + (source * args.blocks + block) * args.weights.strip_tiles * TILE_INPUTS;
    }

    // Writes a tensor core's result: a strip's outputs for eight rows.
    DEVICE void write(int strip, int first_row, const float (&sums)[4]) const {
        if (strip >= args.weights.strips) return;
        const int upper = strip * STRIP_OUTPUTS + fragment_row(), lower = upper + 8;
        const float* bias = args.bias + size_t(rows.matrix) * args.weights.strips * STRIP_OUTPUTS;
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

// For a few rows, where all that counts is to keep memory busy. A block has one strip, whose tiles its warps take in
// turn, so even a small matrix fills the device and no sums pass between blocks.
template <Format FORMAT>
DEVICE void multiply_few(const Product& args) {
    constexpr int WARPS = 8, AHEAD = 4 * WARPS;
    const Matrices& weights = args.weights;
    const Job job(args, FEW_ROWS, [&](const Job& job) {
        for (int tile = warp(); tile < AHEAD; tile += WARPS) prefetch_tile(weights, job.strip(blockIdx.x), tile);
    });
    if (job.is_idle()) return;

    const uint8_t* strip = job.strip(blockIdx.x);
    const auto* x = reinterpret_cast<const uint4*>(job.x(fragment_row())) + lane() % 4;
    // Two sums, so that one product needn't wait for the last.
    float sums[2][4] = {};
    for (int index = warp(); index < weights.strip_tiles; index += WARPS) {
        Tile<FORMAT> tile;
        tile.load(weights, strip, index);
        prefetch_tile(weights, strip, index + AHEAD);
        UNROLL for (int span = 0; span < TILE_SPANS; span++) {
            const uint4 inputs = x[(index * TILE_SPANS + span) * 4];
            uint32_t unpacked[2][4];
            tile.unpack(unpacked, span);
            mma_bf16(sums[0], unpacked[0], inputs.x, inputs.y);
            mma_bf16(sums[1], unpacked[1], inputs.z, inputs.w);
        }
    }

    SHARED(by_warp, float[WARPS][4][WARP]);
    UNROLL for (int i = 0; i < 4; i++) by_warp[warp()][i][lane()] = sums[0][i] + sums[1][i];
    __syncthreads();
    if (warp() > 0) return;
    float total[4] = {};
    UNROLL for (int i = 0; i < 4 * WARPS; i++) total[i % 4] += by_warp[i / 4][i % 4][lane()];
    job.write(blockIdx.x, 0, total);
}

// Adds up the sums of the blocks that share outputs, in a fixed order. True in the one block that then has them.
template <int COUNT>
DEVICE bool gather_splits(const Product& args, float (&sums)[COUNT][4]) {
    const int group = (blockIdx.z / args.splits * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    const auto partial = [&](int split, int i) {
        return reinterpret_cast<float4*>(args.partials) + ((group * args.splits + split) * COUNT + i) * blockDim.x +
               threadIdx.x;
    };
    UNROLL for (int i = 0; i < COUNT; i++) {
        *partial(blockIdx.z % args.splits, i) = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
        UNROLL for (float& sum : sums[i]) sum = 0;
    }
    if (!is_last_to_arrive(args.arrivals + group, args.splits)) return false;
    for (int split = 0; split < args.splits; split++) {
        UNROLL for (int i = 0; i < COUNT; i++) {
            const float4 part = __ldcg(partial(split, i));
            sums[i][0] += part.x, sums[i][1] += part.y, sums[i][2] += part.z, sums[i][3] += part.w;
        }
    }
    return true;
}

// For more rows. Activations come through a pipeline in shared memory, and each warp has two strips.
template <Format FORMAT, int ROWS, int STRIPS>
DEVICE void multiply_tiled(const Product& args) {
    constexpr int THREADS = STRIPS / 2 * WARP, OCTETS = ROWS / 8, AHEAD = 4;
    constexpr int ROW_COPIERS = TILE_INPUTS / 8, PASS_ROWS = THREADS / ROW_COPIERS;
    const Matrices& weights = args.weights;
    const int first_strip = blockIdx.x * STRIPS + 2 * warp(), split = blockIdx.z % args.splits;
    const int first = weights.strip_tiles * split / args.splits, end = weights.strip_tiles * (split + 1) / args.splits;
    const Job job(args, ROWS, [&](const Job& job) {
        for (int i = 0; i < 2 * AHEAD; i++) prefetch_tile(weights, job.strip(first_strip + i % 2), first + i / 2);
    });
    if (job.is_idle()) return;

    auto* stages = reinterpret_cast<bf16(*)[ROWS][STAGED_INPUTS]>(dynamic_shared());
    const int copied_row = threadIdx.x / ROW_COPIERS, copied_input = threadIdx.x % ROW_COPIERS * 8;
    // In 16-byte units, which keeps each to one register.
    uint32_t sources[ROWS / PASS_ROWS];
    UNROLL for (int pass = 0; pass < ROWS / PASS_ROWS; pass++) {
        sources[pass] = (job.x(copied_row + pass * PASS_ROWS) + copied_input - args.x) / 8;
    }
    const auto fetch = [&](int tile) {
        UNROLL for (int pass = 0; pass < ROWS / PASS_ROWS; pass++) {
            if (tile >= end) break;
            copy_async(&stages[tile % PRODUCT_STAGES][copied_row + pass * PASS_ROWS][copied_input],
                       args.x + size_t(sources[pass]) * 8 + tile * TILE_INPUTS);
        }
        commit_copies();
    };
    UNROLL for (int stage = 0; stage < PRODUCT_STAGES - 1; stage++) fetch(first + stage);

    const uint8_t* strips[2] = {job.strip(first_strip), job.strip(first_strip + 1)};
    float sums[2 * OCTETS][4] = {};
    // The largest blocks have a multiprocessor to themselves, so they hide their own loads, if registers allow.
    constexpr bool LOADS_EARLY = ROWS == MANY_ROWS && FORMAT != Format::Bf16;
    Tile<FORMAT> tiles[2], next[2];
    UNROLL for (int i = 0; i < 2 && LOADS_EARLY; i++) next[i].load(weights, strips[i], first);
    for (int index = first; index < end; index++) {
        UNROLL for (int i = 0; i < 2; i++) {
            if constexpr (LOADS_EARLY) {
                tiles[i] = next[i];
                next[i].load(weights, strips[i], min(index + 1, end - 1));
            } else {
                tiles[i].load(weights, strips[i], index);
            }
            prefetch_tile(weights, strips[i], index + AHEAD);
        }
        await_copies<PRODUCT_STAGES - 2>();
        __syncthreads();
        fetch(index + PRODUCT_STAGES - 1);

        const bf16* x = &stages[index % PRODUCT_STAGES][fragment_row()][lane() % 4 * 8];
        UNROLL for (int span = 0; span < TILE_SPANS; span++) {
            uint32_t unpacked[2][2][4];
            UNROLL for (int i = 0; i < 2; i++) tiles[i].unpack(unpacked[i], span);
            UNROLL for (int octet = 0; octet < OCTETS; octet++) {
                const uint4 inputs =
                    *reinterpret_cast<const uint4*>(x + octet * 8 * STAGED_INPUTS + span * SPAN_INPUTS);
                UNROLL for (int i = 0; i < 2; i++) mma_bf16(sums[2 * octet + i], unpacked[i][0], inputs.x, inputs.y);
                UNROLL for (int i = 0; i < 2; i++) mma_bf16(sums[2 * octet + i], unpacked[i][1], inputs.z, inputs.w);
            }
        }
    }

    // The largest tiles are chosen only when they fill the device as they are.
    if (ROWS < MANY_ROWS && args.splits > 1 && !gather_splits(args, sums)) return;
    UNROLL for (int i = 0; i < 2 * OCTETS; i++) job.write(first_strip + i % 2, i / 2 * 8, sums[i]);
}

template <Format FORMAT>
DEVICE void multiply_some(const Product& args) {
    multiply_tiled<FORMAT, SOME_ROWS, SOME_STRIPS>(args);
}

template <Format FORMAT>
DEVICE void multiply_many(const Product& args) {
    multiply_tiled<FORMAT, MANY_ROWS, MANY_STRIPS>(args);
}

KERNEL(product_int3_few, Product, 256, 4) { multiply_few<Format::Int3>(args); }
KERNEL(product_int3_some, Product, 128, 4) { multiply_some<Format::Int3>(args); }
KERNEL(product_int3_many, Product, 256, 1) { multiply_many<Format::Int3>(args); }
KERNEL(product_int4_few, Product, 256, 4) { multiply_few<Format::Int4>(args); }
KERNEL(product_int4_some, Product, 128, 4) { multiply_some<Format::Int4>(args); }
KERNEL(product_int4_many, Product, 256, 1) { multiply_many<Format::Int4>(args); }
KERNEL(product_int8_few, Product, 256, 4) { multiply_few<Format::Int8>(args); }
KERNEL(product_int8_some, Product, 128, 3) { multiply_some<Format::Int8>(args); }
KERNEL(product_int8_many, Product, 256, 1) { multiply_many<Format::Int8>(args); }
KERNEL(product_e2m1_few, Product, 256, 4) { multiply_few<Format::E2m1>(args); }
KERNEL(product_e2m1_some, Product, 128, 4) { multiply_some<Format::E2m1>(args); }
KERNEL(product_e2m1_many, Product, 256, 1) { multiply_many<Format::E2m1>(args); }
KERNEL(product_e4m3_few, Product, 256, 4) { multiply_few<Format::E4m3>(args); }
KERNEL(product_e4m3_some, Product, 128, 3) { multiply_some<Format::E4m3>(args); }
KERNEL(product_e4m3_many, Product, 256, 1) { multiply_many<Format::E4m3>(args); }
KERNEL(product_bf16_few, Product, 256, 3) { multiply_few<Format::Bf16>(args); }
KERNEL(product_bf16_some, Product, 128, 3) { multiply_some<Format::Bf16>(args); }
KERNEL(product_bf16_many, Product, 256, 1) { multiply_many<Format::Bf16>(args); }
