# Mixtral 8x22B: 140,620,634,112 parameters, of which 39,152,031,744 are active.
family: llama
vocab_size: 32000
hidden_size: 6144
num_layers: 56
num_heads: 48
num_kv_heads: 8
intermediate_size: 16384
rope_theta: 1000000
context_length: 65536
num_experts: 8
expert_size: 16384
