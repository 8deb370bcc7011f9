# Llama 3.1 70B: 70,553,706,496 parameters.
family: llama
vocab_size: 128256
hidden_size: 8192
num_layers: 80
num_heads: 64
num_kv_heads: 8
intermediate_size: 28672
rope_theta: 500000
rope_scaling: llama3
rope_factor: 8
rope_original_length: 8192
context_length: 131072
