# 2,948,065,280 parameters.
family: rwkv
version: 7
vocab_size: 65536
hidden_size: 2560
num_layers: 32
decay_rank: 96
rate_rank: 96
value_rank: 64
gate_rank: 320
