# 191,084,544 parameters.
family: rwkv
version: 7
vocab_size: 65536
hidden_size: 768
num_layers: 12
decay_rank: 64
rate_rank: 64
value_rank: 32
gate_rank: 128
