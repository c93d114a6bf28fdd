"""How codes are chosen."""
