# Llama 3.2 3B: 3,212,749,824 parameters.
family: llama
vocab_size: 128256
hidden_size: 3072
num_layers: 28
num_heads: 24
num_kv_heads: 8
intermediate_size: 8192
rope_theta: 500000
rope_scaling: llama3
rope_factor: 32
rope_original_length: 8192
context_length: 131072
tie_embeddings: true
