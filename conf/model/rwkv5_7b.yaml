# 7,518,044,160 parameters.
family: rwkv
version: 5
vocab_size: 65536
hidden_size: 4096
num_layers: 32
