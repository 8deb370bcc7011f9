# Like stage 1, and also shards the gradients.
stage: 2
