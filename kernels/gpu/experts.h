// What comes before and after experts' products. A choice is one of a row's experts, numbered `row * each + i`.
#pragma once

#include "job.h"
#include "rows.h"

ABI CONSTANT int ROUTE_THREADS = 256;

ABI enum class Scoring { Softmax, Sigmoid, SqrtSoftplus };

// A warp routes a row, and the last block to finish sorts all choices by expert. It has an int of shared memory for
// each expert.
ABI struct Route {
    View logits;
    const GLOBAL int* count;
    int experts;
    // The experts that can be chosen. The rest take every row.
    int routed;
    // Those that this rank has. A choice of another gets the place -1.
    int first_here;
    int here;
    int top_k;
    int each;
    float cap;
    Scoring scoring;
    const GLOBAL float* bias;
    // `[token][top_k]`, or null.
    const GLOBAL int* table;
    const GLOBAL int* tokens;
    bool normalize;
    float tiny;
    float scale;
    // For each choice: its expert, its share, and its place once sorted.
    GLOBAL int* chosen;
    GLOBAL float* shares;
    GLOBAL int* places;
    // The row at each place.
    GLOBAL int* sources;
    // The places cut into tiles of one expert each, and then empty tiles.
    GLOBAL RowTile* row_tiles;
    int tile_rows;
    int tile_count;
    GLOBAL int* arrivals;
};

DEVICE void route_row(const THREAD Route& args, int row) {
    const auto logit = [&](int expert) { return soft_cap(args.logits[row][expert], args.cap); };
    float peak = -INFINITY, total = 0;
    if (args.scoring == Scoring::Softmax) {
        for (int expert = lane(); expert < args.experts; expert += WARP) peak = fmaxf(peak, logit(expert));
        peak = warp_reduce<Max>(peak);
        for (int expert = lane(); expert < args.experts; expert += WARP) total += expf(logit(expert) - peak);
        total = warp_reduce<Sum>(total);
    }
    const auto score = [&](int expert) {
        if (args.scoring == Scoring::Softmax) return expf(logit(expert) - peak) / total;
        return args.scoring == Scoring::Sigmoid ? sigmoid(logit(expert)) : sqrtf(softplus(logit(expert)));
    };

    // Ranks are distinct whatever the scores, so even NaN chooses experts that exist.
    Rank last = ABOVE_ALL;
    const auto next_best = [&] {
        Rank best = 0;
        for (int expert = lane(); expert < args.routed; expert += WARP) {
            const Rank rank = rank_of(score(expert) + (args.bias ? args.bias[expert] : 0), expert);
            if (rank < last && rank > best) best = rank;
        }
        return index_of(last = warp_reduce<Max>(best));
    };
    GLOBAL int* chosen = args.chosen + row * args.each;
    float sum = 0;
    for (int i = 0; i < args.each; i++) {
        const int expert = i >= args.top_k ? args.routed + i - args.top_k
                           : args.table    ? args.table[args.tokens[row] * args.top_k + i]
                                           : next_best();
        sum += score(expert);
        if (lane() == i % WARP) publish(chosen + i, expert);
    }
    const float factor = args.scale / (args.normalize ? sum + args.tiny : 1);
    for (int i = lane(); i < args.each; i += WARP) {
        args.shares[row * args.each + i] = score(read_published(chosen + i)) * factor;
    }
}

DEVICE bool is_here(const THREAD Route& args, int expert) {
    return args.first_here <= expert && expert < args.first_here + args.here;
}

// The order within an expert is left to chance, as no row's result depends on it.
DEVICE void sort_choices(const THREAD Route& args, int choices) {
    SHARED int* cursors = own_shared<int>();
    for (int expert = threadIdx.x; expert < args.experts; expert += ROUTE_THREADS) cursors[expert] = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < choices; i += ROUTE_THREADS)
        atomicAdd_block(&cursors[read_published(args.chosen + i)], 1);
    __syncthreads();

    int places = 0, tiles = 0;
    for (int start = 0; start < args.experts; start += ROUTE_THREADS) {
        const int expert = start + threadIdx.x, rows = is_here(args, expert) ? cursors[expert] : 0;
        const int first = block_scan(rows, places);
        GLOBAL RowTile* tile = args.row_tiles + block_scan(ceil_div(rows, args.tile_rows), tiles);
        for (int done = 0; done < rows; done += args.tile_rows) {
            *tile++ = RowTile{expert - args.first_here, first + done, min(args.tile_rows, rows - done)};
        }
        if (rows > 0) cursors[expert] = first;
    }
    for (int tile = tiles + threadIdx.x; tile < args.tile_count; tile += ROUTE_THREADS)
        args.row_tiles[tile] = RowTile{0, 0, 0};
    __syncthreads();

    for (int i = threadIdx.x; i < choices; i += ROUTE_THREADS) {
        const int expert = read_published(args.chosen + i);
        args.places[i] = is_here(args, expert) ? atomicAdd_block(&cursors[expert], 1) : -1;
        if (args.places[i] >= 0) args.sources[args.places[i]] = i / args.each;
    }
}

KERNEL(experts_route, Route, ROUTE_THREADS, 1) {
    await_previous_kernel();
    const int row = blockIdx.x * (ROUTE_THREADS / WARP) + warp();
    if (row < *args.count) route_row(args, row);
    if (is_last_to_arrive(args.arrivals, gridDim.x)) sort_choices(args, *args.count * args.each);
}

ABI struct Mix {
    View results;
    const GLOBAL int* places;
    const GLOBAL float* shares;
    int each;
    float scale;
    View residual;
    Target y;
};

KERNEL(experts_mix, Mix, ROW_THREADS, 1) {
    fill(args.y, [&](int row, int column) {
        float sum = 0;
        for (int choice = row * args.each; choice < (row + 1) * args.each; choice++) {
            if (args.places[choice] >= 0) sum += args.shares[choice] * args.results[args.places[choice]][column];
        }
        return sum * args.scale + (args.residual.data ? args.residual[row][column] : 0);
    });
}
