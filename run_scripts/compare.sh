#!/usr/bin/env bash
# `lavis-cl compare` on N GPUs, for the scripts beside this one: compare.sh N_GPUS PROJECT [ARGUMENT ...]
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
python=python
venv=${VENV:-.venv}
[[ $venv == /* ]] || venv=$checkout/$venv
[[ -x $venv/bin/python ]] && python=$venv/bin/python
exec "$python" -m torch.distributed.run --standalone --nproc_per_node="$1" -m lavis_cl compare \
    --cfg-path "$checkout/projects/$2.yaml" "${@:3}"
