datasets:
  vqacl:
    data_type: images
