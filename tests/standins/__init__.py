"""Stand-ins for all that nightly.py talks to. docs/contributing.md shows how to use them."""
