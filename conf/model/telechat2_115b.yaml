# 113,282,916,352 parameters.
family: telechat
vocab_size: 131072
hidden_size: 8192
num_layers: 96
num_heads: 64
intermediate_size: 40960
num_kv_heads: 8
norm_eps: 1.0e-8
