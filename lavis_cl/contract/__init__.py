"""The contract that every method must keep, checked on two small backbones. `lavis-cl check-method` runs it."""
