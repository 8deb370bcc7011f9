"""The engine on PyTorch's device mesh: FSDP, and tensor, context and pipeline parallelism, in any combination.

Start with `partition.py`, which says what each rank holds, and then `engine.py`. `pipeline.py` runs the stages,
`layouts.py` says which sizes suit a model, and `backend.py` estimates the cost, from `memory.py` and `transfers.py`.
"""
