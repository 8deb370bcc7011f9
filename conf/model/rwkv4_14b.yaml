# 14,148,597,760 parameters.
family: rwkv
version: 4
vocab_size: 50277
hidden_size: 5120
num_layers: 40
