"""Where live environments run: in threads, in processes or on Ray."""
