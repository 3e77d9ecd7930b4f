#!/usr/bin/env bash
# The methods of "Learning to Compose" on VQACL, all on BLIP-2. reproduce_vqacl.sh takes the paper's backbone for each.
# Further arguments go to `lavis-cl compare`.
set -euo pipefail
if [[ $# -lt 2 ]]; then
    echo "usage: $0 N_GPUS VQA_FOLDER [--seeds ...] [--options KEY=VALUE ...]" >&2
    exit 2
fi
source "$(dirname "$0")/environment.sh"
exec bash "$(dirname "$0")/compare.sh" "$1" vqacl/blip2_flant5xl --out output/compare/vqacl \
    --methods vanilla joint ewc mas er der vs vqacl "gab embedder=$embedder" cl_moe dual_moe "dual_moe fusion=false" \
    --options "datasets.vqacl.root=$2" run.score_experts=true "${@:3}"
