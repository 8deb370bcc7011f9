"""C++ kernels for the WKV operators of versions 4 and 7, for training on a CPU.

`operators.py` makes them PyTorch operators, and `library.py` calls them.
"""
