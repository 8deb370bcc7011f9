# DeepSpeed, with everything on every rank.
stage: 0
