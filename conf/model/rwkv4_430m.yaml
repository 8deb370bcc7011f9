# 430,397,440 parameters.
family: rwkv
version: 4
vocab_size: 50277
hidden_size: 1024
num_layers: 24
