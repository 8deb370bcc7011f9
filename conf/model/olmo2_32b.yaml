# OLMo 2 32B: 32,234,279,936 parameters.
family: llama
vocab_size: 100352
hidden_size: 5120
num_layers: 64
num_heads: 40
num_kv_heads: 8
intermediate_size: 27648
qk_norm: all_heads
post_norm: true
norm_eps: 1.0e-6
rope_theta: 500000
