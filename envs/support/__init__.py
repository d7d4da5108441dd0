"""What every room needs: errors, secrets, importing users' code, threads and processes."""
