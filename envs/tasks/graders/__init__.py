"""The built-in rewards, and the judge."""
