// Causal attention in tiles of queries, and its gradient. A thread keeps one head's tensors in its cache.

#include <cmath>

#include "exponential.h"
#include "products.h"

// tiles.py writes these fields, in this order. Tensors are [batch, length, heads, size].
struct Job {
    Index batch, length, heads, kv_heads, size, tile, probabilities_per_head, threads;
    float *probabilities, *q, *k, *v, *y, *grad_q, *grad_k, *grad_v;  // In the backward pass, `y` is its gradient.

    // Heads are numbered through the whole batch.
    Matrix head_of(float* tensor, Index head, Index count) const {
        return {tensor + (head / count * length * count + head % count) * size, count * size, 1};
    }
    Matrix queries(float* tensor, Index head, Index first) const { return head_of(tensor, head, heads).from(first, 0); }
    Matrix keys(float* tensor, Index head) const { return head_of(tensor, head / (heads / kv_heads), kv_heads); }

    // Call `visit(first query, number of queries, probabilities)`. The probabilities end at the tile's last key.
    template <typename Visit>
    void each_tile(Index head, Visit visit) const {
        float* next = probabilities + head * probabilities_per_head;
        for (Index first = 0; first < length; first += tile) {
            const Index rows = std::min(tile, length - first), seen = first + rows;
            visit(first, rows, Matrix{next, seen, 1});
            next += rows * seen;
        }
    }
};

// The softmax of the first `visible` scaled scores, followed by zeros.
static void softmax(float* row, Index visible, Index count, float scale) {
    std::fill(row + visible, row + count, -INFINITY);  // Whole vectors are faster than a loop that stops early.
    float top = -INFINITY, total = 0;
#pragma omp simd reduction(max : top)
    for (Index i = 0; i < count; i++) top = row[i] > top ? row[i] : top;
#pragma omp simd reduction(+ : total)
    for (Index i = 0; i < count; i++) total += row[i] = exponential(scale * (row[i] - top));
    const float factor = 1 / total;
    for (Index i = 0; i < count; i++) row[i] *= factor;
}

// Turn the gradient of the probabilities into that of the scores.
static void softmax_gradient(float* row, const float* probabilities, Index count, float scale) {
    float mean = 0;
#pragma omp simd reduction(+ : mean)
    for (Index i = 0; i < count; i++) mean += probabilities[i] * row[i];
    for (Index i = 0; i < count; i++) row[i] = scale * probabilities[i] * (row[i] - mean);
}

extern "C" void forward(const Job& j) {
    const float scale = 1 / std::sqrt(j.size);
#pragma omp parallel for schedule(dynamic) num_threads(j.threads)
    for (Index head = 0; head < j.batch * j.heads; head++)
        j.each_tile(head, [&](Index first, Index rows, Matrix p) {
            const Index seen = first + rows;
            multiply({j.queries(j.q, head, first), j.keys(j.k, head).transposed(), p, rows, j.size, seen});
            for (Index r = 0; r < rows; r++) softmax(p.at(r, 0), first + r + 1, seen, scale);
            multiply({p, j.keys(j.v, head), j.queries(j.y, head, first), rows, seen, j.size});
        });
}

// It adds to `grad_k` and `grad_v`, so one thread takes all the heads that share their keys.
extern "C" void backward(const Job& j) {
    const float scale = 1 / std::sqrt(j.size);
    const Index group = j.heads / j.kv_heads;
#pragma omp parallel for schedule(dynamic) num_threads(j.threads)
    for (Index task = 0; task < j.batch * j.kv_heads; task++) {
        std::vector<float> scores(j.tile * j.length);
        for (Index head = task * group; head < (task + 1) * group; head++)
            j.each_tile(head, [&](Index first, Index rows, Matrix p) {
                const Index seen = first + rows;
                const Matrix grad_y = j.queries(j.y, head, first), q = j.queries(j.q, head, first);
                const Matrix grad_scores{scores.data(), seen, 1};
                multiply({p.transposed(), grad_y, j.keys(j.grad_v, head), seen, rows, j.size}, true);
                multiply({grad_y, j.keys(j.v, head).transposed(), grad_scores, rows, j.size, seen});
                for (Index r = 0; r < rows; r++) softmax_gradient(grad_scores.at(r, 0), p.at(r, 0), seen, scale);
                multiply({grad_scores, j.keys(j.k, head), j.queries(j.grad_q, head, first), rows, seen, j.size});
                multiply({grad_scores.transposed(), q, j.keys(j.grad_k, head), seen, rows, j.size}, true);
            });
    }
}
