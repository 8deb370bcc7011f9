# 450,834,432 parameters.
family: rwkv
version: 7
vocab_size: 65536
hidden_size: 1024
num_layers: 24
decay_rank: 64
rate_rank: 64
value_rank: 32
gate_rank: 128
