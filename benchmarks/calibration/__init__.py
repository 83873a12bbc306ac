"""How often the findings are right, on real training with and without a planted fault."""
