"""What a session is made of: binding programs to sizes, running them, and keeping variables."""
