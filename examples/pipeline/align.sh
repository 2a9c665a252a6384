#!/bin/sh
# Aligns the samples of samples.csv to ref.fa, in four steps that go on without this machine.
# `./make_reads.py` makes a small data set, and `bagflow wait merge` brings all.bam here.
set -e
bagflow submit --name index --once bwa index ref.fa
bagflow submit --name align --after index --cores 2 --csv samples.csv 'bwa mem -t 2 ref.fa {r1} {r2} > {sample}.sam'
bagflow submit --name sort --after-each align --csv samples.csv samtools sort -o {sample}.bam {sample}.sam
bagflow submit --name merge --after sort --once 'samtools merge -f all.bam s*.bam'
