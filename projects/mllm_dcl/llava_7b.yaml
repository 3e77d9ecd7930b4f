# MLLM-DCL at MCITlib's settings.
# For GPUs with 40 GB and Python 3.12 or later.
model:
  arch: hf_vlm_cl
  model_type: llava_1.5_7b
  chat_template: vicuna_v1
  pad_to_square: true
  train_projector: true
  projector_lr_scale: 1.0  # a rate of 2e-5
  max_text_tokens: 1024
  max_conversation_tokens: 1400  # with the image and the first turn, about the published 2,048
  lora: {rank: 32, scale: 2.0, dropout: 0.05}
  method:
    name: vanilla

datasets:
  mllm_dcl:
    root: ???

run:
  output_dir: output/mllm_dcl/llava_7b
  max_epoch: 1
  task_epochs: {Med: 3, Sci: 2}
  global_batch_size: 64
  batch_size_train: auto
  batch_size_eval: auto
  init_lr: 2.0e-5
  weight_decay: 0.0
  warmup_steps: 1000000  # so that the share below decides
  max_warmup_fraction: 0.03
  max_grad_norm: 1.0
  num_workers: 4
