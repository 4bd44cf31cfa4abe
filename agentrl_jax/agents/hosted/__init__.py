"""Episodes that a user's own code plays: an agent behind an endpoint, or a program with roles."""
