"""Other kinds of environment, fitted to the contract: classic games, suites and agents' own loops."""
