# 7,392,649,216 parameters.
family: rwkv
version: 4
vocab_size: 50277
hidden_size: 4096
num_layers: 32
