"""`uda_regularizers` inside Lightning, the Hugging Face Trainer and DomainBed."""
