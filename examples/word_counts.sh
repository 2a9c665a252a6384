#!/bin/sh
# Compares the vocabularies of some texts, with command lines that were written for GNU parallel.
#   ./word_counts.sh *.txt                   with bagflow; set BAGFLOW_CONNECT to use a mesh
#   RUN=parallel ./word_counts.sh *.txt      with GNU parallel, which prints the same
set -e
run=${RUN:-bagflow run}

# A task for each text. With --plus, {%.txt} is its name without that ending.
$run --plus 'tr -cs A-Za-z "\n" < {} | tr A-Z a-z | grep . | sort -u > {%.txt}.words' ::: "$@"

# Two texts in each task. -N repeats the word around the placeholder for each of them.
$run -k -N 2 -j 50% grep -c -H . {.}.words ::: "$@"

# Two sources multiply. Each task counts the words that the first text shares with another.
$run -k --tag 'comm -12 {1.}.words {2.}.words | wc -l' ::: "$1" ::: "$@"
