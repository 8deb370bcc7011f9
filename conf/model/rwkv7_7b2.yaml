# 7,199,932,416 parameters.
family: rwkv
version: 7
vocab_size: 65536
hidden_size: 4096
num_layers: 32
decay_rank: 128
rate_rank: 128
value_rank: 96
gate_rank: 480
