"""RWKV 4, 5.2, 6 and 7. Parameters have the names and shapes of the published `.pth` files."""
