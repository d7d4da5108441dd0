"""A transformers model as turngym runs it: opened, viewed, probed, and cut before its output layer."""
