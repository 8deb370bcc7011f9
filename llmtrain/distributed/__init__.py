"""How ranks find each other, communicate and notice each other's failures.

Start with `world.py`, which has the collectives that other packages use, and `mesh.py`, which arranges the ranks along
the axes of parallelism. The other modules are the control plane beneath them, which runs on the host.
"""
