"""One file per LAVIS model family, behind the interface in `base`."""
