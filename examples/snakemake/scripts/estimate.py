"""Adds up the parts' counts. Snakemake defines `snakemake`."""
# ruff: noqa: F821

from pathlib import Path

counts = [map(int, Path(path).read_text().split()) for path in snakemake.input]
inside, total = map(sum, zip(*counts, strict=True))
Path(snakemake.output[0]).write_text(f"{4 * inside / total:.4f}\n")
