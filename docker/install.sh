#!/usr/bin/env bash
# Installs one layer of either Docker target. Usage: install.sh system [PACKAGE...] | dependencies [EXTRA...] | llmtrain
set -euo pipefail
export PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 DEBIAN_FRONTEND=noninteractive
locked() { /opt/llmtrain/bin/pip install --constraint /build/constraints.txt "$@"; }

case "$1" in
  system)
    # torch.compile needs the compiler and Python's headers at run time.
    apt-get update
    apt-get install -y --no-install-recommends ca-certificates g++ python3-dev python3-venv "${@:2}"
    rm -rf /var/lib/apt/lists/*
    getent passwd 1000 >/dev/null || useradd --uid 1000 --home-dir /cache llmtrain
    install -d -m 1777 /cache /train /train/runs /train/data
    python3 -m venv /opt/llmtrain
    locked torch numpy ninja
    ;;
  dependencies)
    python - "${@:2}" > /build/requirements.txt <<'PYTHON'
import sys, tomllib
project = tomllib.load(open("/build/pyproject.toml", "rb"))["project"]
extras = (project["optional-dependencies"][name] for name in ["clean", "eval", "gguf", "tensorboard", *sys.argv[1:]])
print(*sum(extras, project["dependencies"]), sep="\n")
PYTHON
    grep -v '^deepspeed' /build/requirements.txt > /build/others.txt
    locked -r /build/others.txt setuptools wheel py-cpuinfo
    # With DS_BUILD_CPU_ADAM=1 this compiles the one op that llmtrain uses, so its build must see torch.
    locked --no-build-isolation --no-binary deepspeed deepspeed
    ;;
  llmtrain)
    locked --no-deps /build/source
    ;;
esac
