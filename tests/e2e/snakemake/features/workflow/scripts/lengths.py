# ruff: noqa: F821

from pathlib import Path

Path(snakemake.output[0]).write_text(str([len(Path(path).read_text()) for path in snakemake.input]))
