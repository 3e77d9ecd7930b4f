"""What a run leaves on disk, as typed and versioned objects. No other package writes or deletes there."""
