# Like stage 2, and also shards the parameters, so that no rank holds the whole model.
stage: 3
