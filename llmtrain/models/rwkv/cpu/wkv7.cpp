// RWKV-7's recurrence, as in recurrent.py, and its gradient. A head's state stays in the L1 cache.
//
// With S as [key, value], w = e^g - 1, and z for what a token reads along a:
//     z[t] = a[t] S[t-1]      S[t] = (1 + w[t]) S[t-1] + b[t]' z[t] + k[t]' v[t]      y[t] = r[t] S[t]
// The gradient of S follows the same recurrence backwards, so one function, `step`, does all the work.

#include "segments.h"

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

struct Write { const float *rows, *columns; };  // An outer product to add.
struct Read { const float* rows; float* result; };  // A weighted sum of the rows.

// A square matrix whose size is a multiple of 32. It is stored in strips that are two vectors wide.
struct State {
    struct alignas(64) Row { Vector part[2]; };
    Index size;
    std::vector<Row> rows = std::vector<Row>(size * size / (2 * LANES));

    static Row load(const float* x) { return {{*(Vector*)x, *(Vector*)(x + LANES)}}; }

    // Decay the state, write to it twice, and then read it twice. Keys are its columns if it is transposed.
    template <bool is_transposed>
    void step(const float* w, Write first, Write second, Read one, Read other) {
        Row* row = rows.data();
        for (Index column = 0, n = size; column < n; column += 2 * LANES) {
            const Row decay = load(w + column), x = load(first.columns + column), y = load(second.columns + column);
            Row sums[2] = {};
#pragma GCC unroll 4
            for (Index i = 0; i < n; i++, row++) {
                const float wi = w[i], xi = first.rows[i], yi = second.rows[i], p = one.rows[i], q = other.rows[i];
                for (int half = 0; half < 2; half++) {
                    Vector s = row->part[half];
                    s += is_transposed ? s * decay.part[half] : s * wi;
                    s += xi * x.part[half];
                    s += yi * y.part[half];
                    sums[0].part[half] += p * s;
                    sums[1].part[half] += q * s;
                    row->part[half] = s;
                }
            }
            for (int half = 0; half < 2; half++) {
                *(Vector*)(one.result + column + half * LANES) = sums[0].part[half];
                *(Vector*)(other.result + column + half * LANES) = sums[1].part[half];
            }
        }
    }

    // The sums down the columns of the element-wise product with another state.
    void column_products(const State& other, float* result) const {
        std::fill_n(result, size, 0.f);
        for (Index i = 0; i < Index(rows.size()); i++)
            for (int half = 0; half < 2; half++)
                ((Vector*)result)[i / size * 2 + half] += rows[i].part[half] * other.rows[i].part[half];
    }
};

// Tensors: r, k, v, w, a, b, z, y.
static void scan(const Segment& s) {
    Floats zeros(s.size);
    const auto at = [&](int tensor) { return s.tokens(tensor, zeros.data()); };
    const auto r = at(0), k = at(1), v = at(2), w = at(3), a = at(4), b = at(5), z = at(6), y = at(7);
    State state{s.size};
    std::fill_n(z(0), s.size, 0.f);
    for (Index t = 0; t < s.length; t++)
        state.step<false>(w(t), {b(t), z(t)}, {k(t), v(t)}, {r(t), y(t)}, {a(t + 1), z(t + 1)});
}

// Tensors: r, k, v, w, a, b, z, then the gradients of y, r, k, v, g, a and b.
// Summing down columns is much faster than along rows, so the gradients that are indexed by key use transposed states.
static void gradients(const Segment& s) {
    Floats zeros(s.size), carried(s.size);
    const auto at = [&](int tensor) { return s.tokens(tensor, zeros.data()); };
    const auto r = at(0), k = at(1), v = at(2), w = at(3), a = at(4), b = at(5), z = at(6), dy = at(7);
    const auto dr = at(8), dk = at(9), dv = at(10), dg = at(11), da = at(12), db = at(13);
    const auto dz = dg;  // Each token's dz is needed only until its dg is known.

    State d_state{s.size};
    for (Index t = s.length - 1; t >= 0; t--)
        d_state.step<false>(w(t + 1), {a(t + 1), dz(t + 1)}, {r(t), dy(t)}, {k(t), dv(t)}, {b(t), dz(t)});

    constexpr Index INTERVAL = 32;
    State state{s.size};
    std::vector<State> snapshots;
    std::fill_n(da(0), s.size, 0.f);
    for (Index t = 0; t < s.length; t++) {
        state.step<true>(w(t), {z(t), b(t)}, {v(t), k(t)}, {dy(t), dr(t)}, {dz(t + 1), da(t + 1)});
        if (t % INTERVAL == INTERVAL - 1) snapshots.push_back(state);
    }

    // Let P[t] be S[t] times its gradient, summed over the values. Then no stored state is needed, because
    //     P[t] = dg[t+1] + r[t] dr[t] + a[t+1] da[t+1]      dg[t] = P[t] - k[t] dk[t] - b[t] db[t]
    // Wherever there is a snapshot, P is computed directly, so that rounding errors do not add up along the sequence.
    d_state = State{s.size};
    for (Index t = s.length - 1; t >= 0; t--) {
        d_state.step<true>(w(t + 1), {dz(t + 1), a(t + 1)}, {dy(t), r(t)}, {v(t), dk(t)}, {z(t), db(t)});
        if (t + 1 < s.length) std::copy(carried.begin(), carried.end(), dg(t + 1));
        if (t % INTERVAL == INTERVAL - 1)
            d_state.column_products(snapshots[t / INTERVAL], carried.data());
        else
            for (Index i = 0; i < s.size; i++) carried[i] += r(t)[i] * dr(t)[i] + a(t + 1)[i] * da(t + 1)[i];
        for (Index i = 0; i < s.size; i++) carried[i] -= k(t)[i] * dk(t)[i] + b(t)[i] * db(t)[i];
    }
    std::fill_n(dg(0), s.size, 0.f);
}

extern "C" void forward(const Job* job) { for_each_segment(*job, scan); }

extern "C" void backward(const Job* job) { for_each_segment(*job, gradients); }
