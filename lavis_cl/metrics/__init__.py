"""Pure functions: from the score of an answer up to the summaries of a run."""
