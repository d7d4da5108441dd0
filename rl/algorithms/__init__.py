"""Advantages, losses, and the records that combine them into algorithms."""
