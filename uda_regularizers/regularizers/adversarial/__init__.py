"""Methods that train a discriminator or a critic against the encoder."""
