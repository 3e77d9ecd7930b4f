"""What a person reads, made from a run's results alone."""
