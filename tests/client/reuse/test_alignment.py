"""Real work: index a reference, align a sample sheet, sort, edit one input and resume."""

import random
import shutil
import subprocess
from pathlib import Path

from support.isolation import require

SAMPLES = ["s1", "s2", "s3"]
STEPS = [
    ("bwa index {}", ["ref.fa"]),
    ("bwa mem ref.fa reads/{}.fq > {}.sam", SAMPLES),
    ("samtools sort -o {}.bam {}.sam && samtools index {}.bam", SAMPLES),
]


def reads_of(genome, seed):
    starts = random.Random(seed).sample(range(len(genome) - 80), 50)
    return "".join(f"@r{start}\n{genome[start : start + 80]}\n+\n{'I' * 80}\n" for start in starts)


def tree(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_only_the_edited_sample_runs_again_and_the_files_equal_a_serial_runs(project, tmp_path):
    require(shutil.which("bwa") and shutil.which("samtools"), "bwa and samtools are not installed")
    genome = "".join(random.Random(0).choices("ACGT", k=5000))
    project.write("ref.fa", f">chr\n{genome}\n")
    for sample in SAMPLES:
        project.write(f"reads/{sample}.fq", reads_of(genome, sample))
    assert [project.run(*step) for step in STEPS] == [values for _, values in STEPS]

    project.write("reads/s2.fq", reads_of(genome, "corrected"))
    assert [project.run(*step) for step in STEPS] == [[], ["s2"], ["s2"]]

    shutil.copy("ref.fa", tmp_path)
    shutil.copytree("reads", tmp_path / "reads")
    for line, values in STEPS:
        for value in values:
            subprocess.run(["bash", "-c", line.replace("{}", value)], cwd=tmp_path, check=True, capture_output=True)
    assert tree(Path()) == tree(tmp_path)
