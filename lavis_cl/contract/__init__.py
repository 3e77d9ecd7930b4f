"""The contract that every method must keep, checked on small backbones. `lavis-cl check-method` runs it."""
