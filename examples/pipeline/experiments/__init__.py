"""Studies, methods, networks and the discriminator comparison."""
