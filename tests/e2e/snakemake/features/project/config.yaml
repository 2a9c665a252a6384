first: from the Snakefile
second: from the Snakefile
