"""Running models on the vendors' own toolchains, and learning from what happens."""
