# Plain PyTorch: one device, or DistributedDataParallel on several.
stage: null
