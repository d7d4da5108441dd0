"""The built-in sampler: its thread, its scheduler and its prefix cache."""
