"""Methods that constrain the weights or the features, whatever the domain."""
