"""Rows from files, tables and data frames, as they were meant."""
