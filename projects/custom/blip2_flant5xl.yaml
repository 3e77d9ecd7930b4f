# BLIP-2 with Flan-T5-XL, with the settings of projects/vqacl/blip2_flant5xl.yaml. For GPUs.
# It is not tuned for this data.
model:
  arch: blip2_t5_cl
  model_type: pretrain_flant5xl
  question_cleaning: lowercase
  method:
    name: open_moe

datasets:
  custom:
    root: ???

run:
  output_dir: output/custom/blip2_flant5xl
  init_lr: 1.0e-5
  max_warmup_fraction: 0.5
  auto_length: true
  max_epoch: 12 # at most
  global_batch_size: 80
  batch_size_train: 10
  batch_size_eval: 16
  num_workers: 4
