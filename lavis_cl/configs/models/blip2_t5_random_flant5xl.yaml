# The shapes of pretrain_flant5xl with random weights, to check memory and speed without the downloads.
model:
  arch: blip2_t5_cl
  model_type: random_flant5xl
  note: The weights are random, so the scores mean nothing.

  random_weights: true
  pretrained: ""
  vit_weights: ""
  t5_model: google/flan-t5-small  # for its tokenizer, which all sizes share
  t5_config: {vocab_size: 32128, d_model: 2048, d_kv: 64, d_ff: 5120, num_heads: 32, num_layers: 24, num_decoder_layers: 24}

  image_size: 224
  num_query_token: 32
  vit_config: {patch_size: 14, embed_dim: 1408, depth: 39, num_heads: 16, mlp_ratio: 4.3637}
