# 35,435,059,200 parameters.
family: telechat
vocab_size: 131072
hidden_size: 6144
num_layers: 64
num_heads: 48
intermediate_size: 20480
