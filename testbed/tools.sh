#!/usr/bin/env bash
# The linters, ML frameworks and servers that the tests use, and the peers of the benchmarks.
# Usage: tools.sh up | stock | peers | env

set -euo pipefail

TOOLS=${RUNYARD_TOOLS_DIR:-/var/tmp/runyard-ci}
PYTHON_TOOLS=(ruff==0.17.8 mypy==2.5.0 maturin==1.16.0 hydra-core==1.3.8 uv==0.14.0)
TRAINER=(transformers==5.27.1 accelerate==1.16.0)
TORCHX=torchx==0.7.0
# What DI-engine 0.5.3 imports. With its own pins, pip would replace the CPU build of torch.
DING_NEEDS=('numpy<2' 'setuptools<80' gym==0.25.1 gymnasium treevalue hbutils tensorboardX easydict pyyaml cloudpickle tabulate click
  pynng sniffio redis mpire einops rich requests flask responses urlobject hickle matplotlib trueskill yapf wandb)

# The tests import few of the modules that pip installs, so it compiles none.
install_tools() {
  mkdir -p "$TOOLS"
  if ! command -v chromium >/dev/null || ! command -v redis-server >/dev/null || ! command -v jq >/dev/null; then
    apt-get update --quiet
    DEBIAN_FRONTEND=noninteractive apt-get install --yes --quiet --no-install-recommends chromium jq redis-server
  fi
  [[ -x $TOOLS/plain/bin/python3 ]] || python3 -m venv --without-pip "$TOOLS/plain"
  [[ -x $TOOLS/linters/bin/pip ]] || python3 -m venv "$TOOLS/linters"
  "$TOOLS/linters/bin/pip" install --quiet --no-compile "${PYTHON_TOOLS[@]}"
  if ! "$TOOLS/torch/bin/python" -c 'import torch' 2>/dev/null; then
    rm -rf "$TOOLS/torch"
    micromamba create --yes --quiet --prefix "$TOOLS/torch" -c conda-forge python=3.12 pytorch-cpu numpy
  fi
  "$TOOLS/torch/bin/python" -m pip install --quiet --no-compile --root-user-action=ignore py-spy lightning tensorboard hydra-core "${TRAINER[@]}"
  [[ -x $TOOLS/torchx/bin/pip ]] || "$TOOLS/torch/bin/python" -m venv --system-site-packages "$TOOLS/torchx"
  "$TOOLS/torchx/bin/pip" install --quiet --no-compile "$TORCHX"
  [[ -x $TOOLS/ding/bin/pip ]] || "$TOOLS/torch/bin/python" -m venv --system-site-packages "$TOOLS/ding"
  "$TOOLS/ding/bin/pip" install --quiet --no-compile "${DING_NEEDS[@]}"
  "$TOOLS/ding/bin/pip" install --quiet --no-compile --no-deps DI-engine==0.5.3 DI-treetensor DI-toolkit
  [[ -x $TOOLS/embedding/bin/pip ]] || "$TOOLS/torch/bin/python" -m venv --system-site-packages "$TOOLS/embedding"
  "$TOOLS/embedding/bin/pip" install --quiet --no-compile transformers duckdb pyarrow fsspec cloudpickle
  if [[ ! -x $TOOLS/s3/bin/weed ]]; then
    rm -rf "$TOOLS/s3"
    micromamba create --yes --quiet --prefix "$TOOLS/s3" -c conda-forge seaweedfs
  fi
  install_mpi frameworks 5
  install_mpi old-mpi 4
  "$TOOLS/frameworks/bin/python" -m pip install --quiet --no-compile --root-user-action=ignore jax xgboost-cpu
  [[ -x $TOOLS/kubeflow/bin/pip ]] || python3 -m venv "$TOOLS/kubeflow"
  "$TOOLS/kubeflow/bin/pip" install --quiet --no-compile kubeflow==0.5.0
  if [[ ! -e $TOOLS/oldest/lmod/lmod ]]; then
    rm -rf "$TOOLS/oldest"
    micromamba create --yes --quiet --prefix "$TOOLS/oldest" -c conda-forge python=3.9 lmod
  fi
}

install_mpi() {
  [[ -x $TOOLS/$1/bin/mpirun ]] && return
  rm -rf "${TOOLS:?}/$1"
  micromamba create --yes --quiet --prefix "$TOOLS/$1" -c conda-forge python=3.12 pip "openmpi=$2" mpi4py
}

# For the slow tests that compare runyard with Slurm's own srun.
install_stock() {
  [[ -x $TOOLS/stock/bin/pip ]] || "$TOOLS/torch/bin/python" -m venv --system-site-packages "$TOOLS/stock"
  DS_ACCELERATOR=cpu "$TOOLS/stock/bin/pip" install --quiet --no-compile \
    cloudpickle deepspeed hydra-submitit-launcher ipython pyte pytorch-ignite rich mmengine-lite
  [[ -x $TOOLS/old-jax/bin/pip ]] || python3 -m venv "$TOOLS/old-jax"
  "$TOOLS/old-jax/bin/pip" install --quiet --no-compile jax==0.4.30 jaxlib==0.4.30
}

install_peers() {
  command -v rsync >/dev/null || apt-get install --yes --quiet --no-install-recommends rsync
  [[ -x $TOOLS/peers/bin/pip ]] || python3 -m venv "$TOOLS/peers"
  "$TOOLS/peers/bin/pip" install --quiet cloudpickle 'dask[distributed]' duckdb fsspec hyperqueue numpy pyarrow ray
  [[ -x $TOOLS/smallpond/bin/pip ]] || python3 -m venv "$TOOLS/smallpond"
  "$TOOLS/smallpond/bin/pip" install --quiet smallpond==0.15.0 duckdb==1.2.2 'numpy<2' 'pandas<3' 'setuptools<81'
  "$TOOLS/ding/bin/pip" install --quiet pyzmq
  [[ -x $TOOLS/torchft/bin/pip ]] || "$TOOLS/torch/bin/python" -m venv --system-site-packages "$TOOLS/torchft"
  "$TOOLS/torchft/bin/pip" install --quiet torchft==0.2.0 'opentelemetry-sdk==1.39.*'
}

print_variables() {
  cat <<VARIABLES
export RUNYARD_TOOLS_DIR=$TOOLS
export RUNYARD_TEST_TORCH_PYTHON=$TOOLS/torch/bin/python
export RUNYARD_TEST_TORCHX_PYTHON=$TOOLS/torchx/bin/python
export RUNYARD_TEST_DING_PYTHON=$TOOLS/ding/bin/python
export RUNYARD_TEST_FRAMEWORKS_PYTHON=$TOOLS/frameworks/bin/python
export RUNYARD_TEST_OLD_MPI_PYTHON=$TOOLS/old-mpi/bin/python
export RUNYARD_TEST_HYDRA_PYTHON=$TOOLS/linters/bin/python
export RUNYARD_TEST_KUBEFLOW_PYTHON=$TOOLS/kubeflow/bin/python
export RUNYARD_TEST_EMBEDDING_PYTHON=$TOOLS/embedding/bin/python
export RUNYARD_TEST_STOCK_PYTHON=$TOOLS/stock/bin/python
export RUNYARD_TEST_OLD_JAX_PYTHON=$TOOLS/old-jax/bin/python
export RUNYARD_TEST_UV=$TOOLS/linters/bin/uv
export RUNYARD_TEST_WEED=$TOOLS/s3/bin/weed
export RUNYARD_TEST_LMOD=$TOOLS/oldest/lmod/lmod
VARIABLES
}

case ${1-} in
  up) install_tools ;;
  stock) install_tools; install_stock ;;
  peers) install_tools; install_peers ;;
  env) print_variables ;;
  *) echo "usage: tools.sh up | stock | peers | env" >&2; exit 1 ;;
esac
