"""RWKV 4, 5.2, 6 and 7. Parameters have the names and shapes of the published `.pth` files.

Start with `model.py`. `recurrent.py` defines the WKV operators most plainly.
"""
