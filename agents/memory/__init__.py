"""Latent memory (MemGen): a frozen reasoner writes, a weaver inserts latent tokens, and a trigger says where.

`config` holds the settings, `parts` the weights, `store` what sampler and scorer share, and `stepper` the sampler.
"""
