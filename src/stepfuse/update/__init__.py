"""How a rule becomes the programs that step a parameter."""
