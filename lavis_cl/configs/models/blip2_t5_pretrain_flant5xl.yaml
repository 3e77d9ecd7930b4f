model:
  arch: blip2_t5_cl
  model_type: pretrain_flant5xl

  pretrained: https://storage.googleapis.com/sfr-vision-language-research/LAVIS/models/BLIP2/blip2_pretrained_flant5xl.pth
  vit_weights: https://storage.googleapis.com/sfr-vision-language-research/LAVIS/models/BLIP2/eva_vit_g.pth
  t5_model: google/flan-t5-xl

  image_size: 224
  num_query_token: 32
  vit_config: {patch_size: 14, embed_dim: 1408, depth: 39, num_heads: 16, mlp_ratio: 4.3637}
