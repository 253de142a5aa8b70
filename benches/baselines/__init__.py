"""The same networks in plain PyTorch: "usual" as they are published, and "tuned" as an expert would rewrite them."""
