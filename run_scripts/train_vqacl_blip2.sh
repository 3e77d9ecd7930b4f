#!/usr/bin/env bash
# The paper's experiment on N GPUs. Every step has 80 samples, whatever N is.
set -euo pipefail
if [[ $# -lt 2 ]]; then
    echo "usage: $0 N_GPUS VQA_FOLDER [KEY=VALUE ...]" >&2
    exit 2
fi
checkout=$(cd "$(dirname "$0")/.." && pwd)
python=python
venv=${VENV:-.venv}
[[ $venv == /* ]] || venv=$checkout/$venv
[[ -x $venv/bin/python ]] && python=$venv/bin/python
exec "$python" -m torch.distributed.run --standalone --nproc_per_node="$1" "$checkout/train.py" \
    --cfg-path "$checkout/projects/vqacl/blip2_flant5xl.yaml" --options "datasets.vqacl.root=$2" "${@:3}"
