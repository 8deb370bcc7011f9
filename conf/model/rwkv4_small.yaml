# A two-layer model whose vocabulary size comes from the data.
family: rwkv
version: 4
vocab_size: 0
hidden_size: 512
num_layers: 2
