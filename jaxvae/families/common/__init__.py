"""What the families share: the `Family` class, blocks of layers, and tools for reading checkpoints."""
