// Many matrix products in one parallel loop.
//
// Each thread takes whole parts of the results. So the experts of a mixture need no barrier between them, and no result
// depends on the number of threads.

#include <cmath>

#include "products.h"

// Cut a product into about `count` equal tasks. The squarer they are, the less is packed twice.
static void split(const Product& p, Index count, std::vector<Product>& tasks) {
    if (p.columns <= WIDTH && (count == 1 || std::max(p.rows, p.columns) <= 2 * COLUMNS)) return tasks.push_back(p);
    const Index first = std::max<Index>(count / 2, 1), second = std::max<Index>(count - first, 1);
    const bool cuts_rows = p.columns <= WIDTH && p.rows >= p.columns;
    const Index size = cuts_rows ? p.rows : p.columns, unit = cuts_rows ? ROWS : COLUMNS;
    const Index cut = (size * first / (first + second) + unit - 1) / unit * unit;
    split(p.part(0, 0, cuts_rows ? cut : p.rows, cuts_rows ? p.columns : cut), first, tasks);
    split(cuts_rows ? p.part(cut, 0, size - cut, p.columns) : p.part(0, cut, p.rows, size - cut), second, tasks);
}

extern "C" void multiply_all(const Product* products, int count, bool adds, int threads) {
    double total = 0;
    for (int i = 0; i < count; i++) total += products[i].work();
    std::vector<Product> tasks;
    for (const Product* p = products; p < products + count; p++) {
        if (p->work() == 0) continue;
        const Index share = std::ceil(p->work() / total * threads), blocks = (p->columns + WIDTH - 1) / WIDTH;
        split(*p, (blocks + share - 1) / share * share, tasks);  // A multiple of its share of the threads.
    }
    std::sort(tasks.begin(), tasks.end(), [](auto& a, auto& b) { return a.work() > b.work(); });
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (tasks.size() > 1)
    for (std::size_t i = 0; i < tasks.size(); i++) multiply(tasks[i], adds);
}
