# 68,976,648,192 parameters.
family: llama
vocab_size: 32000
hidden_size: 8192
num_layers: 80
num_heads: 64
num_kv_heads: 8
intermediate_size: 28672
