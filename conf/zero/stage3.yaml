# Ranks share the parameters too: none holds the whole model.
stage: 3
