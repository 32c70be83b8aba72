"""What a model's layers ask for and a 310P would get wrong: it is fixed, limited to where it is right, or refused."""
