"""`llmtrain clean`: filters, deduplicates and decontaminates a corpus with datatrove.

Start with `run.py`. It plans a `Job`, whose `steps.py` run as datatrove tasks under `local.py` or `slurm.py`. What
happens to a single document is in `stages/`.
"""
