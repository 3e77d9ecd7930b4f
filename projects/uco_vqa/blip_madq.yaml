# The same settings as `blip_published`, with another output folder.
# For GPUs. Lines marked "ours" depart from the values of ZAF, on which MaDQ builds.
model:
  arch: blip_vqa_cl
  model_type: base
  question_cleaning: lavis
  image_size: 384
  adapt_image_encoder: true
  train_answer_head: true
  lora: {rank: 16, scale: 0.0625, dropout: 0.0}
  method:
    name: madq

datasets:
  uco_vqa:
    root: ???
    answers: disjoint
    split: standard

run:
  output_dir: output/uco_vqa/blip_madq
  init_lr: 1.25e-3
  weight_decay: 0.05
  warmup_steps: 0
  max_epoch: 12
  global_batch_size: 16  # ours: ZAF halves it after the first task
  batch_size_train: 8
  num_workers: 4
