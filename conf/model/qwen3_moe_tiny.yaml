# A demo model that trains in a minute on a CPU. Its other sizes are derived from hidden_size.
family: llama
hidden_size: 128
num_layers: 4
qk_norm: head
norm_eps: 1.0e-6
num_experts: 8
