"""Attention as one kernel, which never stores the scores."""
