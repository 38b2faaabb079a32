"""The reference pipeline: data, networks, methods, training, sweeps and reports."""
