# 1,515,106,304 parameters.
family: rwkv
version: 4
vocab_size: 50277
hidden_size: 2048
num_layers: 24
