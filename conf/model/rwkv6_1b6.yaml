# 1,599,873,024 parameters.
family: rwkv
version: 6
vocab_size: 65536
hidden_size: 2048
num_layers: 24
