"""Other libraries' formats and interfaces. Each is imported by name, as most need an extra."""
