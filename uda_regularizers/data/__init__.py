"""Model calls as trees of tensors, the target stream, and augmentation."""
