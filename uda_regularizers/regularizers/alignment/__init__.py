"""Methods that minimize a divergence between the domains."""
