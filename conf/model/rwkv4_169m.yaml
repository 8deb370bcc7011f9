# 169,342,464 parameters.
family: rwkv
version: 4
vocab_size: 50277
hidden_size: 768
num_layers: 12
