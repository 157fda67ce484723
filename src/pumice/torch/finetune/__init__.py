"""What `pumice finetune` does: read DATA, train with transformers' Trainer, and save."""
