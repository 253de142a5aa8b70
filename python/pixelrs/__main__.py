"""`python -m pixelrs`."""

from .cli import main

main(prog_name="pixelrs")
