# Build from the repository's root; docs/docker.md has the commands.
ARG CPU_BASE=debian:bookworm-20250520-slim@sha256:90522eeb7e5923ee2b871c639059537b30521272f10ca86fdbbbb2b75a8c40cd
ARG CUDA_BASE=nvidia/cuda:13.0.1-devel-ubuntu24.04

FROM ${CPU_BASE} AS cpu
ENV PATH=/opt/llmtrain/bin:$PATH
ARG PIP_EXTRA_INDEX_URL
ARG PIP_FIND_LINKS
ARG DS_BUILD_CPU_ADAM=1
# The layers that change least come first: the system and torch, the other dependencies, the source.
COPY docker/install.sh constraints.txt /build/
RUN /build/install.sh system
COPY pyproject.toml /build/
RUN DS_ACCELERATOR=cpu /build/install.sh dependencies
COPY . /build/source/
RUN /build/install.sh llmtrain
# The id given to --user may have no user name or home folder, so set both.
ENV HOME=/cache XDG_CACHE_HOME=/cache USER=llmtrain TORCHINDUCTOR_CACHE_DIR=/cache/inductor PYTHONUNBUFFERED=1
WORKDIR /train
USER 1000:1000
ENTRYPOINT ["llmtrain"]

FROM ${CUDA_BASE} AS cuda
ENV PATH=/opt/llmtrain/bin:$PATH
ARG PIP_EXTRA_INDEX_URL
ARG PIP_FIND_LINKS
ARG DS_BUILD_CPU_ADAM=1
COPY docker/install.sh constraints.txt /build/
# Without the RDMA libraries and their drivers, NCCL silently falls back to TCP. rdmacm-utils pulls in librdmacm,
# whose own package name differs between releases.
RUN /build/install.sh system libibverbs1 ibverbs-providers ibverbs-utils rdmacm-utils
COPY pyproject.toml /build/
RUN DS_ACCELERATOR=cuda /build/install.sh dependencies fla
COPY . /build/source/
RUN /build/install.sh llmtrain
ENV HOME=/cache XDG_CACHE_HOME=/cache USER=llmtrain TORCHINDUCTOR_CACHE_DIR=/cache/inductor PYTHONUNBUFFERED=1
WORKDIR /train
USER 1000:1000
ENTRYPOINT ["llmtrain"]
