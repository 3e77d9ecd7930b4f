# UCIT at MCITlib's settings.
# For GPUs with 40 GB and Python 3.12 or later.
model:
  arch: hf_vlm_cl
  model_type: llava_1.5_7b
  chat_template: vicuna_v1
  pad_to_square: true
  train_projector: true
  projector_lr_scale: 0.1  # a rate of 2e-5
  max_text_tokens: 1024
  max_conversation_tokens: 1400  # with the image and the first turn, about the published 2,048
  lora: {rank: 16, scale: 2.0, dropout: 0.05}
  method:
    name: vanilla

datasets:
  ucit:
    root: ???
    # MCITlib trains on padded images, and tests on their centres. UCIT's own code pads in both, and allows 128 tokens.
    vis_processor: {eval: {name: unpadded}}
    max_answer_tokens: 256

run:
  output_dir: output/ucit/llava_7b
  max_epoch: 1
  global_batch_size: 64
  batch_size_train: auto
  batch_size_eval: auto
  init_lr: 2.0e-4
  weight_decay: 0.0
  warmup_steps: 1000000  # so that the share below decides
  max_warmup_fraction: 0.03
  max_grad_norm: 1.0
  num_workers: 4
