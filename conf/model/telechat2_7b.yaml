# 7,617,351,680 parameters.
family: telechat
vocab_size: 131072
hidden_size: 4096
num_layers: 30
num_heads: 32
intermediate_size: 12288
