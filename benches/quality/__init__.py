"""How good the trained models are."""
