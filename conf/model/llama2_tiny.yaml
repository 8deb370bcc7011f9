# Learns in a minute on a CPU. Heads and the feed-forward width follow hidden_size.
family: llama
hidden_size: 128
num_layers: 4
