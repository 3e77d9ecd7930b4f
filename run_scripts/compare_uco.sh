#!/usr/bin/env bash
# The comparisons of "Re-evaluating Continual VQA". Further arguments go to `lavis-cl compare`.
#   main       the paper's methods on BLIP; zaf takes the other benchmark as its unlabelled data
#   blip2      the methods that the paper also runs on BLIP-2
#   momentum   MaDQ's momentum from 0.75 to 0.95
#   orders     GQA's three task orders, which the paper runs on the shifted split
#   answers    the same methods with the original answers and with disjoint ones
set -euo pipefail
usage() {
    echo "usage: $0 N_GPUS main|blip2|momentum|orders|answers uco_gqa|uco_vqa standard|shifted GQA_FOLDER VQA_FOLDER" \
        "[--seeds ...] [--options KEY=VALUE ...]" >&2
    exit 2
}
[[ $# -ge 6 ]] || usage
gpus=$1 experiment=$2 benchmark=$3 split=$4
case $benchmark in
    uco_gqa) root=$5 other=uco_vqa other_root=$6 memory=memory_size=2800 ;; # 400 per task, as MaDQ keeps questions
    uco_vqa) root=$6 other=uco_gqa other_root=$5 memory=memory_size=3200 ;;
    *) usage ;;
esac
source "$(dirname "$0")/environment.sh"
project=blip_published
shared=(vanilla layered_lora lwf "er $memory" "cls_er $memory")
gab="gab $memory embedder=$embedder"
case $experiment in
    main) runs=(--methods "${shared[@]}" joint ewc "$gab" zaf moe_adapters madq) ;;
    blip2) runs=(--methods "${shared[@]}" "$gab" madq_star) project=blip2_flant5xl ;;
    momentum) runs=(--methods "madq momentum="{0.75,0.8,0.85,0.9,0.95}) ;;
    orders) runs=(--methods "${shared[@]}" zaf madq joint --orders order1 order2 order3) ;;
    answers)
        runs=(--methods)
        for method in "${shared[@]}" madq; do runs+=("$method datasets.$benchmark.answers="{original,disjoint}); done
        ;;
    *) usage ;;
esac
exec bash "$(dirname "$0")/compare.sh" "$gpus" "$benchmark/$project" --out "output/compare/$benchmark/$split/$experiment" \
    --published "${runs[@]}" --options "datasets.$benchmark.root=$root" "datasets.$benchmark.split=$split" \
    "datasets.$benchmark.unlabelled.name=$other" "datasets.$benchmark.unlabelled.root=$other_root" "${@:7}"
