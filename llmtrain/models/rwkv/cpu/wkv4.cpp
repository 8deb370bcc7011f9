// RWKV-4's recurrence, as in recurrent.py, and its gradient.

#include "exponential.h"
#include "segments.h"

// The weights of the state and of a token in the token's output (past, now) and in the next state (kept, added).
struct Weights {
    float next_top, past, now, kept, added;
};

// The large exponents are subtracted before u and g are added, which would otherwise be lost to rounding.
static inline Weights weights(float top, float k, float g, float u) {
    const float highest = top > u + k ? top : u + k, next_top = top + g > k ? top + g : k;
    return {next_top, exponential(top - highest), exponential(k - highest + u), exponential(top - next_top + g),
            exponential(k - next_top)};
}

// Tensors: k, v, g, u, y. A state is the channels' numerators, denominators and tops. `history` receives each token's.
static void scan(const Segment& s, float* history) {
    const auto keys = s.tokens(0), values = s.tokens(1), outputs = s.tokens(4);
    const float *g = s.job.tensors[2] + s.channel, *u = s.job.tensors[3] + s.channel;
    Floats state(3 * s.size);
    float *numerator = state.data(), *denominator = numerator + s.size, *top = denominator + s.size;
    std::fill_n(top, s.size, -1e30f);
    for (Index t = 0; t < s.length; t++) {
        if (history) std::copy(state.begin(), state.end(), history + t * state.size());
        float *k = keys(t), *v = values(t), *y = outputs(t);
#pragma GCC ivdep
        for (Index c = 0; c < s.size; c++) {
            const Weights w = weights(top[c], k[c], g[c], u[c]);
            y[c] = (w.past * numerator[c] + w.now * v[c]) / (w.past * denominator[c] + w.now);
            numerator[c] = w.kept * numerator[c] + w.added * v[c];
            denominator[c] = w.kept * denominator[c] + w.added;
            top[c] = w.next_top;
        }
    }
}

// Tensors: k, v, g, u, then the gradients of k, v, g, u and y. Those of g and u are [batch, width], and are added to.
static void gradients(const Segment& s) {
    const auto keys = s.tokens(0), values = s.tokens(1), d_keys = s.tokens(4), d_values = s.tokens(5);
    const auto d_outputs = s.tokens(8);
    const float *g = s.job.tensors[2] + s.channel, *u = s.job.tensors[3] + s.channel;
    const Index row = s.sequence * s.job.width + s.channel;
    float *dg = s.job.tensors[6] + row, *du = s.job.tensors[7] + row;
    Floats history(3 * s.size * s.length), d_numerator(s.size), d_denominator(s.size);
    scan(s, history.data());  // This leaves y in the place of k's gradient.
    for (Index t = s.length - 1; t >= 0; t--) {
        float *numerator = &history[3 * s.size * t], *denominator = numerator + s.size, *top = denominator + s.size;
        float *k = keys(t), *v = values(t), *dk = d_keys(t), *dv = d_values(t), *dy = d_outputs(t);
#pragma GCC ivdep
        for (Index c = 0; c < s.size; c++) {
            const Weights w = weights(top[c], k[c], g[c], u[c]);
            const float y = dk[c], d_sum = dy[c] / (w.past * denominator[c] + w.now);
            const float d_own = d_sum * w.now * (v[c] - y);
            dk[c] = d_own + w.added * (d_numerator[c] * v[c] + d_denominator[c]);
            dv[c] = d_sum * w.now + w.added * d_numerator[c];
            dg[c] += w.kept * (d_numerator[c] * numerator[c] + d_denominator[c] * denominator[c]);
            du[c] += d_own;
            d_numerator[c] = w.kept * d_numerator[c] + w.past * d_sum;
            d_denominator[c] = w.kept * d_denominator[c] - w.past * d_sum * y;
        }
    }
}

extern "C" void forward(const Job* job) {
    for_each_segment(*job, [](const Segment& s) { scan(s, nullptr); });
}

extern "C" void backward(const Job* job) { for_each_segment(*job, gradients); }
