"""What runs a model for verification. An oracle counts only for the calls on which it is known to be sound."""
