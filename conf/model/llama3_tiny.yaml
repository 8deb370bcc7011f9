# A demo model that trains in a minute on a CPU. Its other sizes are derived from hidden_size.
family: llama
hidden_size: 128
num_layers: 4
rope_theta: 500000
rope_scaling: llama3
rope_factor: 8
rope_original_length: 512
