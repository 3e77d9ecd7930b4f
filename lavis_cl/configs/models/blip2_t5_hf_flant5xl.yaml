model:
  arch: blip2_t5_cl
  model_type: hf_flant5xl

  pretrained: Salesforce/blip2-flan-t5-xl
  image_size: 224
