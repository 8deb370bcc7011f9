# Stage 3, with the optimizer and the parameters in host memory.
stage: 3
offload_optimizer: true
offload_parameters: true
