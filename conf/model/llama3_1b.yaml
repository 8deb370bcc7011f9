# Llama 3.2 1B: 1,235,814,400 parameters.
family: llama
vocab_size: 128256
hidden_size: 2048
num_layers: 16
num_heads: 32
num_kv_heads: 8
intermediate_size: 8192
rope_theta: 500000
rope_scaling: llama3
rope_factor: 32
rope_original_length: 8192
context_length: 131072
tie_embeddings: true
