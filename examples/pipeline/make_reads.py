#!/usr/bin/env python3
"""Writes a random genome, paired reads of three samples, and samples.csv into the current directory."""

import random
from pathlib import Path

GENOME_BASES, FRAGMENT_BASES, READ_BASES, PAIRS = 20_000, 300, 100, 200
COMPLEMENT = str.maketrans("ACGT", "TGCA")

rng = random.Random(1)
genome = "".join(rng.choices("ACGT", k=GENOME_BASES))
Path("ref.fa").write_text(f">chr1\n{genome}\n")
Path("reads").mkdir(exist_ok=True)
rows = ["sample,r1,r2"]
for sample in ("s1", "s2", "s3"):
    starts = [rng.randrange(GENOME_BASES - FRAGMENT_BASES) for _ in range(PAIRS)]
    forward = [genome[start : start + FRAGMENT_BASES] for start in starts]
    backward = [fragment.translate(COMPLEMENT)[::-1] for fragment in forward]
    for end, strands in ((1, forward), (2, backward)):
        reads = (f"@{sample}.{n}\n{strand[:READ_BASES]}\n+\n{'I' * READ_BASES}\n" for n, strand in enumerate(strands))
        Path(f"reads/{sample}_{end}.fq").write_text("".join(reads))
    rows.append(f"{sample},reads/{sample}_1.fq,reads/{sample}_2.fq")
Path("samples.csv").write_text("\n".join(rows) + "\n")
