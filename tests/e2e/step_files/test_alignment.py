"""The pipeline of docs/pipelines.md, with the real programs, while an agent dies."""

import random
import subprocess
from pathlib import Path

from support.harness import wait_until
from support.machines import start_away

SAMPLES = [{"sample": name, "r1": f"{name}_1.fq", "r2": f"{name}_2.fq"} for name in ("s1", "s2", "s3")]
PAIRS = 40


def write_reads(user):
    rng = random.Random(1)
    genome = "".join(rng.choices("ACGT", k=60_000))
    user.write({"ref.fa": f">chr\n{genome}\n", "s2.sam": "stale", ".gitignore": "*.sam\n*.bam\n"})
    for sample in (row["sample"] for row in SAMPLES):
        starts = [rng.randrange(len(genome) - 300) for _ in range(PAIRS)]
        mates = [genome[start + 200 : start + 300][::-1].translate(str.maketrans("ACGT", "TGCA")) for start in starts]
        for end, reads in ((1, [genome[start : start + 100] for start in starts]), (2, mates)):
            records = (f"@{sample}.{number}\n{read}\n+\n{'I' * 100}\n" for number, read in enumerate(reads))
            user.write({f"{sample}_{end}.fq": "".join(records)})


def test_it_ends_with_no_client_and_no_shared_disk(mesh, user):
    write_reads(user)
    (keeper,) = start_away(mesh, 1, slots=0)
    index = user.submit(["bwa", "index", "ref.fa"], name="index")
    align = user.submit("bwa mem ref.fa {r1} {r2} > {sample}.sam", SAMPLES, name="align", after=index)
    sort = user.submit("samtools sort -o {sample}.bam {sample}.sam", SAMPLES, name="sort", after_each=align)
    merge = user.submit("samtools merge all.bam *.bam", name="merge", after=sort)
    start_away(mesh, 2, "--label", "place=away")
    wait_until(lambda: all(bag["copies"] for bag in mesh.json("status")), "copies of all steps")
    keeper.kill()
    assert user.output(merge) == ""
    mesh.run("wait", merge, cwd=user.directory)
    mapped = subprocess.run(["samtools", "view", "-c", "-F4", "all.bam"], capture_output=True, check=True).stdout
    assert int(mapped) == 2 * PAIRS * len(SAMPLES)
    assert all(Path(name).exists() for name in ("ref.fa.bwt", "s1.sam", "s3.bam"))
    assert Path("s2.sam").read_text().startswith("@")
