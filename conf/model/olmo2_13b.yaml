# OLMo 2 13B: 13,716,198,400 parameters.
family: llama
vocab_size: 100352
hidden_size: 5120
num_layers: 40
num_heads: 40
num_kv_heads: 40
intermediate_size: 13824
qk_norm: all_heads
post_norm: true
norm_eps: 1.0e-6
rope_theta: 500000
