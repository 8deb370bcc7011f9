"""The path from files to batches. Start with `corpus.py`, which opens the sources, and then `batches.py`.

`sources/` finds the files, `readers/` reads their records, `prepare/` tokenises them and `binidx/` stores the ids.
`samples.py` cuts the ids into samples, and `order.py` decides which samples each step trains on.
"""
