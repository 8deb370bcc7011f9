# Learns in a minute or two on a CPU. The other sizes follow hidden_size.
family: rwkv
version: 5
hidden_size: 128
num_layers: 2
