# CL-MoE's setting: LLaVA-7B before its instruction tuning, with experts on all seven layers of each block.
# For GPUs with 40 GB and Python 3.12 or later.
# model.model_type=llava_1.5_7b takes the tuned LLaVA instead. That one has seen VQA v2, and the results say so.
model:
  arch: hf_vlm_cl
  model_type: llava_1.5_7b_untuned
  chat_template: vicuna_v1
  pad_to_square: true
  train_projector: true
  projector_lr_scale: 0.1
  lora: {rank: 32, scale: 2.0, dropout: 0.05}  # for the other methods
  method:
    name: cl_moe
    experts: 8  # as in "Learning to Compose"; CL-MoE's scripts have 4
    rank: 32
    alpha: 64

datasets:
  vqacl:
    root: ???
    image_filter: true

run:
  output_dir: output/vqacl/llava_7b
  max_epoch: 1
  global_batch_size: 32
  batch_size_train: 8
  batch_size_eval: 16
  init_lr: 2.0e-4
  weight_decay: 0.0
  warmup_steps: 1000000  # so that the share below decides
  max_warmup_fraction: 0.03
  max_grad_norm: 1.0
  num_workers: 4
