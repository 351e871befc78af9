"""flopgate beside its peers, on synthetic inputs, in one run. `make bench` runs it."""
