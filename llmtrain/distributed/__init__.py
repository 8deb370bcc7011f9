"""How ranks find each other, communicate and notice each other's failures.
Start with `world.py` (collectives) and `mesh.py` (axes of parallelism). The rest is the control plane, on the host."""
