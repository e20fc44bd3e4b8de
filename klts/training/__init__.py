"""Fine-tuning with source dropout."""
