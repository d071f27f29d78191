// What a gated MLP makes of its two projections.
#pragma once

#include "common.h"

ABI enum class Curve { None, Silu, ClampedSilu, Situ };

ABI struct Gating {
    Curve curve;
    float gate_limit;
    float up_limit;
};

DEVICE float activate(const THREAD Gating& gating, float gate, float up) {
    switch (gating.curve) {
        case Curve::ClampedSilu:
            return silu(fminf(gate, gating.gate_limit)) * fminf(fmaxf(up, -gating.up_limit), gating.up_limit);
        case Curve::Situ: return soft_cap(gate, gating.gate_limit) * sigmoid(gate) * soft_cap(up, gating.up_limit);
        default: return silu(gate) * up;
    }
}
