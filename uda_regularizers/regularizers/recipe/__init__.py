"""The default recipe, and the label-free test that configures it."""
