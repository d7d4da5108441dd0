"""`python -m turngym.cli`, for launchers that run a module."""

from .main import main

if __name__ == "__main__":
    raise SystemExit(main())
