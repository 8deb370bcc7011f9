# Two layers, with the vocabulary taken from the data.
family: rwkv
version: 4
vocab_size: 0
hidden_size: 512
num_layers: 2
