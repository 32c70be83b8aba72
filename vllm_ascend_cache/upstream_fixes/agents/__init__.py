"""What makes an agent's requests lose their prefix, or hides that they hit."""
