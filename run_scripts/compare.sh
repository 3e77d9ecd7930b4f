#!/usr/bin/env bash
# `lavis-cl compare` on N GPUs, for the scripts beside this one: compare.sh N_GPUS PROJECT [ARGUMENT ...]
# PROJECTS can name a folder with your own copies of the project files.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
exec "$python" -m torch.distributed.run --standalone --nproc_per_node="$1" -m lavis_cl compare \
    --cfg-path "${PROJECTS:-$checkout/projects}/$2.yaml" "${@:3}"
