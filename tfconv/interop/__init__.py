"""Other libraries' formats and interfaces. Each module needs an extra, and is imported by name."""
