"""Times the kernel library beside its peers. Run `make bench`."""
