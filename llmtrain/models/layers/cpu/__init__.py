"""Matrix products and attention for the CPUs on which torch's own are slow, and the build of C++ kernels."""
