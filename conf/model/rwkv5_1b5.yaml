# 1,577,754,624 parameters.
family: rwkv
version: 5
vocab_size: 65536
hidden_size: 2048
num_layers: 24
