// Divides a batch among threads, for the kernels of wkv4.cpp and wkv7.cpp.
//
// Tensors are contiguous fp32. One thread computes all of a head, or a group of channels, of one sequence, so the
// results depend neither on the number of threads nor on the rest of the batch.

#include <algorithm>
#include <cstdint>
#include <vector>
#ifdef __SSE__
#include <xmmintrin.h>
#endif

using Index = std::int64_t;
using Floats = std::vector<float>;

struct Job {
    float** tensors;
    const bool* starts;  // [batch, length]: the tokens that begin a segment.
    Index batch, length, width, group, threads;
};

// Some channels of one segment. Its state starts empty.
struct Segment {
    const Job& job;
    Index sequence, begin, length, channel, size;

    // One of the job's [batch, length, width] tensors. Past the segment's end, every token is `beyond`.
    auto tokens(int tensor, float* beyond = nullptr) const {
        float* first = job.tensors[tensor] + (sequence * job.length + begin) * job.width + channel;
        return [=, stride = job.width, end = length](Index t) { return t < end ? first + t * stride : beyond; };
    }
};

static void for_each_segment(const Job& job, void (*work)(const Segment&)) {
#pragma omp parallel for collapse(2) num_threads(job.threads)
    for (Index sequence = 0; sequence < job.batch; sequence++)
        for (Index channel = 0; channel < job.width; channel += job.group) {
#ifdef __SSE__
            // A decaying state passes through the subnormal numbers, which are very slow, so round those to zero.
            const unsigned mode = _mm_getcsr();
            _mm_setcsr(mode | _MM_FLUSH_ZERO_ON);
#endif
            const bool* starts = job.starts + sequence * job.length;
            for (Index begin = 0, end; begin < job.length; begin = end) {
                end = std::find(starts + begin + 1, starts + job.length, true) - starts;
                work({job, sequence, begin, end - begin, channel, std::min(job.group, job.width - channel)});
            }
#ifdef __SSE__
            _mm_setcsr(mode);
#endif
        }
}
