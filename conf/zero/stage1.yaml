# Shards the master weights and the optimizer state across ranks.
stage: 1
