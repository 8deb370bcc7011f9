"""From a composed job to a trained model. Start with `loop.py`, the train loop.

`job.py` takes each rank through three stages: `resolve/` checks the job and decides every `auto`, `build.py` creates
the trainer, and the loop runs it. `resume/` finds the checkpoint to continue from, and `recovery/` handles divergence.
"""
