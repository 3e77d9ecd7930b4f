"""Pure functions: the score of an answer, and the summaries of an accuracy matrix."""
