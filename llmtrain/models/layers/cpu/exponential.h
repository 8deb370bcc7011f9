#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>

// e^x for x < 88, to fp32's precision. Unlike std::exp, it lets the compiler vectorise a loop.
static inline float exponential(float x) {
    const float rounder = 0x1.8p23f + 127;  // Adding it leaves the nearest integer, plus 127, in the lowest bits.
    const float shifted = x * 1.44269504f + rounder, twos = shifted - rounder;
    const float rest = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2, in two parts.
    float series = 0, power;
    for (float term : {1 / 5040.f, 1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1.f, 1.f})
        series = series * rest + term;
    std::uint32_t bits;
    std::memcpy(&bits, &shifted, 4);
    bits <<= 23;
    std::memcpy(&power, &bits, 4);
    return x < -87 ? 0 : series * power;
}
