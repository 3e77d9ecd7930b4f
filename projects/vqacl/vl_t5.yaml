# VQACL's own protocol: VL-T5 from random weights, on bottom-up region features. For a GPU.
model:
  arch: vl_t5_cl
  model_type: base
  max_text_tokens: 20
  max_answer_tokens: 10
  decoding: {num_beams: 1, max_new_tokens: 20}  # VQACL's scripts ask for 5 beams, which never reach its decoder
  method:
    name: vqacl

datasets:
  vqacl:
    root: ???
    region_files: [features/train2014_obj36.h5, features/val2014_obj36.h5]
    image_filter: true
    object_groups: true

run:
  output_dir: output/vqacl/vl_t5
  precision: fp32
  target_rule: sampled_weighted
  max_epoch: 3  # for each object group
  global_batch_size: 80
  batch_size_train: 80
  batch_size_eval: 100
  init_lr: 1.0e-4
  lr_sched: linear_warmup_step_lr  # with no decay, the rate stays constant
  warmup_steps: 1000000  # so that the tenth below decides
  max_warmup_fraction: 0.1
  weight_decay: 0.01
  adam_epsilon: 1.0e-6
  max_grad_norm: 5.0
  keep_checkpoints: 1  # each holds the whole model
  num_workers: 4
