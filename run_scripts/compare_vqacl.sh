#!/usr/bin/env bash
# The comparison of "Learning to Compose": BLIP-2 on VQACL. Further arguments go to `lavis-cl compare`.
set -euo pipefail
if [[ $# -lt 2 ]]; then
    echo "usage: $0 N_GPUS VQA_FOLDER [--seeds ...] [--options KEY=VALUE ...]" >&2
    exit 2
fi
encoder=sentence-transformers/all-mpnet-base-v2
exec bash "$(dirname "$0")/compare.sh" "$1" vqacl/blip2_flant5xl --out output/compare/vqacl \
    --methods vanilla joint ewc mas er der vs vqacl "gab embedder=$encoder" cl_moe dual_moe "dual_moe fusion=false" \
    --options "datasets.vqacl.root=$2" run.score_experts=true "${@:3}"
