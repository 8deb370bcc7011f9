# Stage 2, with the optimizer in host memory.
stage: 2
offload_optimizer: true
