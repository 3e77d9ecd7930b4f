model:
  arch: blip2_opt_cl
  model_type: pretrain_opt2.7b

  pretrained: https://storage.googleapis.com/sfr-vision-language-research/LAVIS/models/BLIP2/blip2_pretrained_opt2.7b.pth
  vit_weights: https://storage.googleapis.com/sfr-vision-language-research/LAVIS/models/BLIP2/eva_vit_g.pth
  opt_model: facebook/opt-2.7b

  image_size: 224
  num_query_token: 32
  vit_config: {patch_size: 14, embed_dim: 1408, depth: 39, num_heads: 16, mlp_ratio: 4.3637}
