# 1,527,668,736 parameters.
family: rwkv
version: 7
vocab_size: 65536
hidden_size: 2048
num_layers: 24
decay_rank: 96
rate_rank: 96
value_rank: 64
gate_rank: 256
