"""Token ids on disk: Megatron's binidx pairs, and plain arrays (`token_arrays.py`).

Start with `reader.py`. `writer.py` writes a pair, and `sidecar.py` records what the pair was made from.
"""
