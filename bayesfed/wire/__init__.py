"""What travels between server and sites, and the checks on what arrives."""
