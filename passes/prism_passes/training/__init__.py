"""Making a training step: losses to attach, reverse-mode differentiation, and optimizers."""
