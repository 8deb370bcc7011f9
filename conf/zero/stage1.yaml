# Ranks share the master weights and the optimizer state.
stage: 1
