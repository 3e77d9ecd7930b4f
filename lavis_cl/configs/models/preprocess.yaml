# Every model type has these.
preprocess:
  # No crop, flip or colour change, even in training: they falsify answers about counts, sides and colours.
  vis_processor:
    train: {name: blip_image_eval, image_size: "${model.image_size}"}
    eval: {name: blip_image_eval, image_size: "${model.image_size}"}
  text_processor:
    train: {name: blip_question}
    eval: {name: blip_question}
