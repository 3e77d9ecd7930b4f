"""What BLIP-2 is, whichever library's classes it is made from. Nothing here builds a model."""
