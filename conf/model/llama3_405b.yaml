# Llama 3.1 405B: 405,853,388,800 parameters.
family: llama
vocab_size: 128256
hidden_size: 16384
num_layers: 126
num_heads: 128
num_kv_heads: 8
intermediate_size: 53248
rope_theta: 500000
rope_scaling: llama3
rope_factor: 8
rope_original_length: 8192
context_length: 131072
