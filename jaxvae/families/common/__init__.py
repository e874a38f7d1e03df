"""What the families are made of: the record, the base class, shared blocks, and tools for reading checkpoints."""
