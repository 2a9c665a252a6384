"""The pipeline of docs/pipelines.md, with the real programs, while an agent dies."""

import random
import subprocess
from pathlib import Path

from support.machines import start_away

SAMPLES = ["s1", "s2", "s3"]
PAIRS = 40


def write_reads(user):
    rng = random.Random(1)
    genome = "".join(rng.choices("ACGT", k=60_000))
    user.write({"ref.fa": f">chr\n{genome}\n", "s2.sam": "stale", ".gitignore": "*.sam\n*.bam\n"})
    for sample in SAMPLES:
        starts = [rng.randrange(len(genome) - 300) for _ in range(PAIRS)]
        mates = [genome[start + 200 : start + 300][::-1].translate(str.maketrans("ACGT", "TGCA")) for start in starts]
        for end, reads in ((1, [genome[start : start + 100] for start in starts]), (2, mates)):
            records = (f"@{sample}.{number}\n{read}\n+\n{'I' * 100}\n" for number, read in enumerate(reads))
            user.write({f"{sample}_{end}.fq": "".join(records)})
    user.write({"samples.csv": "sample,r1,r2\n" + "".join(f"{it},{it}_1.fq,{it}_2.fq\n" for it in SAMPLES)})


def test_it_ends_with_no_client_and_no_shared_disk(mesh, user):
    write_reads(user)
    keeper, *_ = start_away(mesh, 3, slots=0)
    for line in (
        ["--name", "index", "--once", "bwa", "index", "ref.fa"],
        ["--name", "align", "--after", "index", "--csv", "samples.csv", "bwa mem ref.fa {r1} {r2} > {sample}.sam"],
        [
            "--name",
            "sort",
            "--after-each",
            "align",
            "--csv",
            "samples.csv",
            "samtools sort -o {sample}.bam {sample}.sam",
        ],
        ["--name", "merge", "--after", "sort", "--once", "samtools merge all.bam *.bam"],
    ):
        mesh.submit(*line, cwd=user.directory)
    start_away(mesh, 2)
    user.ended("index")
    keeper.kill()
    assert user.output("merge") == ""
    mesh.run("wait", "merge", cwd=user.directory)
    mapped = subprocess.run(["samtools", "view", "-c", "-F4", "all.bam"], capture_output=True, check=True).stdout
    assert int(mapped) == 2 * PAIRS * len(SAMPLES)
    assert all(Path(name).exists() for name in ("ref.fa.bwt", "s1.sam", "s3.bam"))
    assert Path("s2.sam").read_text().startswith("@")
