# DeepSpeed without sharding: every rank holds all the state.
stage: 0
