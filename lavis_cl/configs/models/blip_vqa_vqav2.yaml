model:
  arch: blip_vqa_cl
  model_type: vqav2
  note: This BLIP was fine-tuned on all of VQA v2's answers, so any score on VQA v2 questions is inflated.

  pretrained: Salesforce/blip-vqa-base
  tokenizer: ${model.pretrained}

  image_size: 384
  vit_config: {patch_size: 16, embed_dim: 768, depth: 12, num_heads: 12}

  prompt: "{question}"
  decoding: {num_beams: 3, length_penalty: 1.0}
  lora: {rank: 16, scale: 1.0, dropout: 0.0}
