// Logits to a token, by the method of the host's sampler and from the same noise. A block takes a row.
#pragma once

#include "collective.h"

ABI CONSTANT int SAMPLE_THREADS = 1024;
// In place of a token.
ABI CONSTANT int NOT_FINITE = 0x7fffffff;
ABI CONSTANT int NOTHING_ALLOWED = 0x7ffffffe;

ABI struct Change {
    int token;
    float amount;
};

ABI struct Draw {
    bool is_imposed;
    int imposed;
    const GLOBAL Change* changes;
    int change_count;
    // A bit for each token, or null. Tokens past its end are ruled out.
    const GLOBAL uint32_t* mask;
    int mask_words;
    float temperature;
    // Zero for no limit.
    int top_k;
    float top_p;
    float min_p;
    // The two keys of the host's noise.
    const GLOBAL uint32_t* keys;
    bool wants_logprobs;
    int top_logprobs;
};

struct Scored {
    int token;
    float logprob;
};

ABI struct Sample {
    View logits;
    const GLOBAL Draw* draws;
    // Room to work in, as large as the logits.
    Target scores;
    // For each row, the token and then the likeliest ones.
    GLOBAL Scored* results;
    int row_results;
};

// A token's exponential waiting time, as the host's sampler has it.
DEVICE float wait_of(uint32_t token, uint32_t first_key, uint32_t second_key) {
    uint32_t x = (token + first_key) * 0x9e3779b1u;
    x = (x ^ x >> 16 ^ second_key) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    const float quantile = (float(x >> 1) + 0.5f) / 2147483648.0f;
    // The short waits decide the race, and subtracting their quantiles from one would round them away.
    return quantile < 0.01f ? quantile * (1 + quantile * (0.5f + quantile / 3)) : -logf(1 - quantile);
}

// A row of the vocabulary, which the whole block passes over.
struct Vocabulary {
    const GLOBAL float* values;
    int size;

    // A thread reads several values before it visits any, so as to wait for them together.
    template <class Visit>
    DEVICE void for_each(Visit visit) const {
        constexpr int BATCH = 16;
        for (int first = threadIdx.x; first < size; first += BATCH * SAMPLE_THREADS) {
            float batch[BATCH];
            UNROLL for (int i = 0; i < BATCH; i++) batch[i] = values[min(first + i * SAMPLE_THREADS, size - 1)];
            UNROLL for (int i = 0; i < BATCH; i++) {
                if (first + i * SAMPLE_THREADS < size) visit(batch[i], first + i * SAMPLE_THREADS);
            }
        }
    }

    template <class Op, class T, class Term>
    DEVICE T reduce(T start, Term term) const {
        for_each([&](float value, int token) { start = Op()(start, term(value, token)); });
        return block_reduce<Op>(start);
    }

    DEVICE Rank best_below(Rank limit) const {
        return reduce<Max>(
            Rank(0), [&](float value, int token) { return rank_of(value, token) < limit ? rank_of(value, token) : 0; });
    }

    DEVICE float mass_above(float floor) const {
        return reduce<Sum>(0.0f, [&](float weight, int) { return weight > floor ? weight : 0; });
    }

    // The token above `floor` with the greatest weight over its wait.
    DEVICE int race(float floor, uint32_t first_key, uint32_t second_key) const {
        return index_of(reduce<Max>(Rank(0), [&](float weight, int token) {
            return weight > floor ? rank_of(weight / wait_of(token, first_key, second_key), token) : 0;
        }));
    }
};

DEVICE float next_below(float positive) { return positive > 0 ? __uint_as_float(__float_as_uint(positive) - 1) : 0; }

DEVICE int draw_token(const GLOBAL Draw& draw, const THREAD Vocabulary& logits, GLOBAL float* scores) {
    const GLOBAL uint32_t* mask = draw.mask;
    const int mask_words = draw.mask_words;
    const float flaws = logits.reduce<Sum>(0.0f, [&](float logit, int token) {
        const bool allowed = !mask || (token / 32 < mask_words && __ldg(mask + token / 32) >> token % 32 & 1);
        scores[token] = allowed ? logit : -INFINITY;
        return fabsf(logit) < INFINITY ? 0.0f : 1.0f;
    });
    if (flaws > 0) return NOT_FINITE;
    for (int i = threadIdx.x; i < draw.change_count; i += SAMPLE_THREADS) {
        scores[draw.changes[i].token] += draw.changes[i].amount;
    }
    __syncthreads();

    const Vocabulary row = {scores, logits.size};
    const int likeliest = index_of(row.best_below(ABOVE_ALL));
    const float peak = scores[likeliest];
    if (!(fabsf(peak) < INFINITY)) return NOTHING_ALLOWED;
    if (draw.temperature == 0) return likeliest;
    __syncthreads();
    const float steepness = LOG2_E / draw.temperature;
    row.for_each([&](float score, int token) {
        const float power = (score - peak) * steepness;
        scores[token] = power > -100 ? exp2f(power) : 0;
    });
    __syncthreads();

    // Each filter keeps the tokens that weigh more than some floor. The likeliest weighs exactly 1.
    float floor = 0;
    if (draw.top_k > 0) floor = next_below(__uint_as_float(kth_largest(scores, row.size, draw.top_k).key << 1 >> 1));
    const float nucleus = draw.top_p < 1 ? draw.top_p * row.mass_above(floor) : 0;
    floor = fmaxf(floor, next_below(fminf(draw.min_p, 1)));
    while (true) {
        const int token = row.race(floor, draw.keys[0], draw.keys[1]);
        floor = scores[token];
        if (draw.top_p >= 1 || floor >= 1 || row.mass_above(floor) < nucleus) return token;
    }
}

KERNEL(sample, Sample, SAMPLE_THREADS, 1) {
    await_previous_kernel();
    const int row = blockIdx.x;
    if (row >= *args.scores.count) return;
    const GLOBAL Draw& draw = args.draws[row];
    const Vocabulary logits = {args.logits[row], args.scores.width};
    const int token = draw.is_imposed ? draw.imposed : draw_token(draw, logits, args.scores[row]);
    GLOBAL Scored* results = args.results + row * args.row_results;
    if (threadIdx.x == 0) results[0] = Scored{token, 0};
    if (!draw.wants_logprobs || token >= logits.size) return;

    Rank rank = logits.best_below(ABOVE_ALL);
    const float peak = logits.values[index_of(rank)];
    const float log_total = logf(logits.reduce<Sum>(0.0f, [&](float logit, int) { return expf(logit - peak); }));
    for (int i = 0; i <= draw.top_logprobs; i++) {
        if (i > 1) rank = logits.best_below(rank);
        const int scored = i == 0 ? token : index_of(rank);
        if (threadIdx.x == 0) results[i] = Scored{scored, logits.values[scored] - peak - log_total};
    }
}
