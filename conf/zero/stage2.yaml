# Ranks share the gradients too.
stage: 2
