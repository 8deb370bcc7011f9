name: wsd
decay_ratio: 0.1
# As in transformers, the warm-up starts from the learning rate at which the decay ends.
warmup_start_lr: ${scheduler.min_lr}
