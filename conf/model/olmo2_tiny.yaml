# A demo model that trains in a minute on a CPU. Its other sizes are derived from hidden_size.
family: llama
hidden_size: 128
num_layers: 4
qk_norm: all_heads
post_norm: true
norm_eps: 1.0e-6
