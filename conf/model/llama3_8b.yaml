# Llama 3.1 8B: 8,030,261,248 parameters.
family: llama
vocab_size: 128256
hidden_size: 4096
num_layers: 32
num_heads: 32
num_kv_heads: 8
intermediate_size: 14336
rope_theta: 500000
rope_scaling: llama3
rope_factor: 8
rope_original_length: 8192
context_length: 131072
