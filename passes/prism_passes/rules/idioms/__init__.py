"""Short spellings that several families of rules share."""
