# Trains on one node. Run this from the repository's root:
#   mkdir -p runs data cache && export USER_AND_GROUP=$(id -u):$(id -g)
#   docker compose -f docker/compose.yaml run --rm cuda +experiment=llama2_7b data.path=data/corpus
services:
  cpu: &llmtrain
    image: llmtrain:cpu
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
    user: ${USER_AND_GROUP:-1000:1000}
    init: true
    shm_size: 8gb
    stop_grace_period: 10m  # On SIGTERM the run finishes its step and saves.
    ulimits: {memlock: -1}
    environment: {HF_TOKEN: null, HF_ENDPOINT: null, WANDB_API_KEY: null}
    volumes:
      - &runs ${RUNS:-../runs}:/train/runs
      - &data ${DATA:-../data}:/train/data
      - &cache ${CACHE:-../cache}:/cache

  cuda:
    <<: *llmtrain
    image: llmtrain:cuda
    build: {context: .., dockerfile: docker/Dockerfile, target: cuda}
    # InfiniBand is a volume, because an entry under `devices` would stop the container on a host without it.
    volumes: [*runs, *data, *cache, "${INFINIBAND:-/dev/infiniband}:/dev/infiniband"]
    device_cgroup_rules: ["c 231:* rw"]  # The kernel's major number for InfiniBand devices.
    cap_add: [IPC_LOCK]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
