"""Methods that learn from the predictions on the target."""
