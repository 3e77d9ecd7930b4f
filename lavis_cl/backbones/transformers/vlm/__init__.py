"""Any image-text-to-text model of transformers whose language model reads an image as a run of tokens."""
