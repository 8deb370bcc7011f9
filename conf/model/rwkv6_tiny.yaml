# Learns in a minute or two on a CPU. The other sizes follow hidden_size.
family: rwkv
version: 6
hidden_size: 128
num_layers: 2
