"""The loop over tasks: training, scoring, batches and ranks."""
