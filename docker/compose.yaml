# One node. From the repository's root:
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
      - ${RUNS:-../runs}:/train/runs
      - ${DATA:-../data}:/train/data
      - ${CACHE:-../cache}:/cache

  cuda:
    <<: *llmtrain
    image: llmtrain:cuda
    build: {context: .., dockerfile: docker/Dockerfile, target: cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
