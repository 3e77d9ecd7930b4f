datasets:
  custom:
    data_type: images
