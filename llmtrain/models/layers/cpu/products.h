// One thread's fp32 matrix product with AVX2, blocked for the caches as in GotoBLAS.
//
// Every sum is added up in the same order, whatever the strides and the other rows.

#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

using Index = std::int64_t;

constexpr Index ROWS = 6, COLUMNS = 16;    // A tile of the result fills 12 of the 16 registers.
constexpr Index DEPTH = 256, WIDTH = 384;  // A block of the right operand stays in a level 2 cache of 512 KiB.
constexpr Index SLAB = 96;                 // The rows of a column-major left operand that are packed at once.
constexpr Index LINE = 16;                 // The floats in a cache line.

struct Matrix {
    float* data;
    Index row_stride, column_stride;

    float* at(Index row, Index column) const { return data + row * row_stride + column * column_stride; }
    Matrix from(Index row, Index column) const { return {at(row, column), row_stride, column_stride}; }
    Matrix transposed() const { return {data, column_stride, row_stride}; }
};

// avx2.py writes these fields, in this order.
struct Product {
    Matrix left, right, out;
    Index rows, inner, columns;

    double work() const { return double(rows) * columns * (inner + 1); }
    Product part(Index row, Index column, Index height, Index width) const {
        return {left.from(row, 0), right.from(0, column), out.from(row, column), height, inner, width};
    }
};

// Copy 4 rows of 8 columns from a column-major matrix into a panel.
static inline void transpose(Matrix from, float* to) {
    __m256 x[4];
    for (int i = 0; i < 4; i++) x[i] = _mm256_set_m128(_mm_loadu_ps(from.at(0, i + 4)), _mm_loadu_ps(from.at(0, i)));
    const __m256 pairs[2][2] = {{_mm256_unpacklo_ps(x[0], x[1]), _mm256_unpacklo_ps(x[2], x[3])},
                                {_mm256_unpackhi_ps(x[0], x[1]), _mm256_unpackhi_ps(x[2], x[3])}};
    for (int i = 0; i < 2; i++) {
        _mm256_storeu_ps(to + 2 * i * COLUMNS, _mm256_shuffle_ps(pairs[i][0], pairs[i][1], 0x44));
        _mm256_storeu_ps(to + (2 * i + 1) * COLUMNS, _mm256_shuffle_ps(pairs[i][0], pairs[i][1], 0xEE));
    }
}

// Copy a block into row-major panels of SIZE columns each. The last one is padded with zeros.
template <Index SIZE>
static void pack(Matrix block, Index depth, Index width, float* panels) {
    const Index whole = width / SIZE * SIZE;
    Index done = 0;  // The rows of the whole panels that a fast loop has copied.
    if (block.column_stride == 1) {
        for (; done < depth; done++)
            for (Index c = 0; c < whole; c += SIZE) {
                __builtin_prefetch(block.at(done + 6, 0) + c);
                std::memcpy(panels + c * depth + done * SIZE, block.at(done, 0) + c, SIZE * sizeof(float));
            }
    } else if (block.row_stride == 1 && SIZE == COLUMNS) {
        done = depth / 4 * 4;
        for (Index c = 0; c < whole; c += 8)
            for (Index k = 0; k < done; k += 4)
                transpose(block.from(k, c), panels + (c - c % SIZE) * depth + k * SIZE + c % SIZE);
    }
    for (Index c = 0; c < width; c += SIZE)
        for (Index k = c < whole ? done : 0; k < depth; k++)
            for (Index j = 0; j < SIZE; j++) panels[c * depth + k * SIZE + j] = c + j < width ? *block.at(k, c + j) : 0;
}

// Multiply a strip of the left operand by a panel of the right one. `rows` and `columns` are those that `out` has left.
template <bool IS_ROW_MAJOR>
static inline void tile(const float* strip, const float* panel, Index depth, Matrix out, Index rows, Index columns,
                        bool adds) {
    for (Index r = 0; r < ROWS; r++) __builtin_prefetch(out.at(r, 0) + COLUMNS - 1, 1);
    __m256 sums[ROWS][2] = {};
#pragma GCC unroll 4
    for (Index k = 0; k < depth; k++) {
        const __m256 low = _mm256_loadu_ps(panel + k * COLUMNS), high = _mm256_loadu_ps(panel + k * COLUMNS + 8);
        for (Index r = 0; r < ROWS; r++) {
            const __m256 factor = _mm256_set1_ps(strip[IS_ROW_MAJOR ? r * DEPTH + k : k * ROWS + r]);
            sums[r][0] = _mm256_fmadd_ps(factor, low, sums[r][0]);
            sums[r][1] = _mm256_fmadd_ps(factor, high, sums[r][1]);
        }
    }
#pragma GCC unroll 12  // With variable indices, the sums could not stay in registers.
    for (Index i = 0; i < 2 * ROWS; i++) {
        const Index r = i / 2, c = i % 2 * 8;
        if (r >= rows) return;
        float* to = out.at(r, 0) + c;
        const __m256 sum = sums[r][i % 2];
        if (columns >= COLUMNS) {
            _mm256_storeu_ps(to, adds ? _mm256_loadu_ps(to) + sum : sum);
        } else {
            const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
            const __m256i mask = _mm256_cmpgt_epi32(_mm256_set1_epi32(columns - c), lanes);
            _mm256_maskstore_ps(to, mask, adds ? _mm256_maskload_ps(to, mask) + sum : sum);
        }
    }
}

// The product has at most WIDTH columns. IS_ROW_MAJOR describes the left operand.
template <bool IS_ROW_MAJOR>
static void multiply_block(const Product p, bool adds, float* panels, float* strips) {
    constexpr Index slab = IS_ROW_MAJOR ? ROWS : SLAB;
    for (Index k = 0; k < std::max<Index>(p.inner, 1); k += DEPTH) {  // An empty sum must still write its zeros.
        const Index depth = std::min(DEPTH, p.inner - k);
        pack<COLUMNS>(p.right.from(k, 0), depth, p.columns, panels);
        for (Index first = 0; first < p.rows; first += slab) {
            const Index rows = std::min(slab, p.rows - first);
            const Matrix left = p.left.from(first, k), next = left.from(slab, 0);
            if (IS_ROW_MAJOR)
                for (Index r = 0; r < rows; r++) std::copy_n(left.at(r, 0), depth, strips + r * DEPTH);
            else
                pack<ROWS>(left.transposed(), depth, rows, strips);
            for (Index r = 0, tiles = 0; r < rows; r += ROWS)
                for (Index c = 0; c < p.columns; c += COLUMNS, tiles++) {
                    // Each tile fetches a few cache lines of the next slab.
                    for (Index i = 0; i < (IS_ROW_MAJOR ? ROWS : SLAB / LINE); i++)
                        __builtin_prefetch(IS_ROW_MAJOR ? next.at(i, LINE * tiles) : next.at(LINE * i, tiles), 0, 2);
                    tile<IS_ROW_MAJOR>(strips + r * depth, panels + c * depth, depth, p.out.from(first + r, c),
                                       rows - r, p.columns - c, adds || k > 0);
                }
        }
    }
}

// Write the product to `p.out`, whose rows must be contiguous, or add it.
static void multiply(const Product& p, bool adds = false) {
    struct alignas(64) Buffers {
        float panels[DEPTH * WIDTH], strips[DEPTH * SLAB];
    };
    thread_local std::vector<Buffers> buffers(1);
    const auto run = p.left.column_stride == 1 ? multiply_block<true> : multiply_block<false>;
    for (Index c = 0; c < p.columns; c += WIDTH)
        run(p.part(0, c, p.rows, std::min(WIDTH, p.columns - c)), adds, buffers[0].panels, buffers[0].strips);
}
