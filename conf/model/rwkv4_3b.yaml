# 2,984,627,200 parameters.
family: rwkv
version: 4
vocab_size: 50277
hidden_size: 2560
num_layers: 32
