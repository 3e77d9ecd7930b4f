# Full-size BLIP, from weights that were pre-trained on captions and have seen no VQA answers. For GPUs.
# Its learning rates are untuned.
model:
  arch: blip_vqa_cl
  model_type: base
  question_cleaning: lavis
  method:
    name: dual_moe
    question_decoding: {num_beams: 1, temperature: 0.8}
    router_steps: 3000

datasets:
  uco_vqa:
    root: ???
    answers: disjoint
    split: standard

run:
  output_dir: output/uco_vqa/blip
  init_lr: 2.0e-4
  max_epoch: 3
  global_batch_size: 80
  batch_size_train: 20
  num_workers: 4
