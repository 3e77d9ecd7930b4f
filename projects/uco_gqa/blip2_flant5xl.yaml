# BLIP-2 with Flan-T5-XL, with the settings of projects/vqacl/blip2_flant5xl.yaml. For GPUs.
# It is not tuned for this data.
model:
  arch: blip2_t5_cl
  model_type: pretrain_flant5xl
  question_cleaning: lavis
  method:
    name: dual_moe
    router_steps: 3000

datasets:
  uco_gqa:
    root: ???
    answers: disjoint
    split: standard

run:
  output_dir: output/uco_gqa/blip2_flant5xl
  init_lr: 1.0e-5
  max_warmup_fraction: 0.5
  max_epoch: 3
  global_batch_size: 80
  batch_size_train: 10
  batch_size_eval: 16
  num_workers: 4
