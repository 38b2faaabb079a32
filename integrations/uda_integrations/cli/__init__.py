"""The `uda` command: from directories of images to a model that timm loads."""
