# Learns in a minute or two on a CPU. The other sizes follow hidden_size.
family: telechat
hidden_size: 128
num_layers: 4
norm_eps: 1.0e-8
