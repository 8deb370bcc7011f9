# Trains on two nodes. Run this on both, with NODE_RANK=0 on the first and 1 on the second. Both must share RUNS:
#   NODE_RANK=0 MASTER_ADDR=node1 RUNS=/shared/runs DATA=/shared/data \
#     docker compose -f docker/compose.two-nodes.yaml run --rm node +experiment=llama2_7b data.path=data/corpus
services:
  node:
    extends: {file: compose.yaml, service: cuda}
    network_mode: host
    entrypoint:
      - torchrun
      - --nnodes=2
      - --node-rank=${NODE_RANK:?0 on the first node and 1 on the second}
      - --master-addr=${MASTER_ADDR:?the first node's name}
      - --nproc-per-node=gpu
      - --shutdown-timeout=570  # The default of 30 s could interrupt a save.
      - --module
      - llmtrain
