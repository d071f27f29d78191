// Biases on attention's scores.
#pragma once

#include "rows.h"

// Each head's bias for each distance, from its features and a table whose last column is for distance zero.
ABI struct DistanceBiases {
    View features;
    View table;
    int rank;
    int distances;
    Target y;
};

KERNEL(distance_biases, DistanceBiases, ROW_THREADS, 1) {
    fill(args.y, [&](int row, int column) {
        const GLOBAL float* features = args.features[row] + column / args.distances * args.rank;
        float bias = 0;
        for (int i = 0; i < args.rank; i++) {
            bias += features[i] * args.table[i][args.distances - 1 - column % args.distances];
        }
        return bias;
    });
}
