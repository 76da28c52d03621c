"""What the adapters for DeepSpeed, Lightning and Hugging Face are made of."""
