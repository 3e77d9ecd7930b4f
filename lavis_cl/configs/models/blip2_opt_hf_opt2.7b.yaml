model:
  arch: blip2_opt_cl
  model_type: hf_opt2.7b

  pretrained: Salesforce/blip2-opt-2.7b
  image_size: 224
