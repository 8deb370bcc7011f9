# Mistral NeMo: 12,247,782,400 parameters.
family: llama
vocab_size: 131072
hidden_size: 5120
num_layers: 40
num_heads: 32
num_kv_heads: 8
intermediate_size: 14336
model_type: mistral
head_dim: 128
rope_theta: 1000000
context_length: 131072
