"""The settings of a run, their files, and the combinations that are refused. Nothing here loads torch."""
