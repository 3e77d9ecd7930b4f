# Full-size BLIP, from weights that were pre-trained on captions and have seen no VQA answers. For GPUs.
# Its learning rates are untuned.
model:
  arch: blip_vqa_cl
  model_type: base
  question_cleaning: lowercase
  method:
    name: open_moe

datasets:
  custom:
    root: ???

run:
  output_dir: output/custom/blip
  init_lr: 2.0e-4
  auto_length: true
  max_epoch: 12 # at most
  global_batch_size: 80
  batch_size_train: 20
  num_workers: 4
