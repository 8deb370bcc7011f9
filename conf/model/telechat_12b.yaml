# 12,386,432,000 parameters.
family: telechat
vocab_size: 120000
hidden_size: 5120
num_layers: 38
num_heads: 32
intermediate_size: 12288
