"""From users' files to records, and from those to a benchmark's tasks in webdataset shards."""
