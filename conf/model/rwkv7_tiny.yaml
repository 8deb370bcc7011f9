# A demo model that trains in a minute or two on a CPU. Its other sizes are derived from hidden_size.
family: rwkv
version: 7
hidden_size: 128
num_layers: 2
